"""The HTTP server behind `asp serve`, built on Starlette and uvicorn."""
