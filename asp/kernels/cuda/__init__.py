"""The CUDA back end: cuSPARSELt for the products, and Triton for the masks."""
