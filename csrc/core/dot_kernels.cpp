// Compiled once for each kind of dot product, with ASP_KERNELS naming the table that it defines.
#include "dot/bfloat16.h"
#include "dot/int8.h"
#include "dot/matmul.h"

namespace asp {
namespace {

template <class EightSixteen>
Status int8(const Product* products, int64_t count, const Image* image) {
  return with_scalar(products->weights.dtype, [&](auto scalar) {
    using Scalar = decltype(scalar);
    switch (products->weights.format) {
      case ASP_TWO_FOUR_INT8:
        return dot_products<Int8<ASP_TWO_FOUR_INT8>, Scalar>(products, count, image);
      case ASP_EIGHT_SIXTEEN_INT8:
        return dot_products<EightSixteen, Scalar>(products, count, image);
      default: return dot_products<Int8<ASP_DENSE_INT8>, Scalar>(products, count, image);
    }
  });
}

}  // namespace

const DotKernels ASP_KERNELS = {int8<Int8<ASP_EIGHT_SIXTEEN_INT8>>, nullptr};
#if defined(ASP_VNNI)
const DotKernels dot_kernels_bf16 = {int8<EightSixteenVbmi>,
                                     dot_products<TwoFourBFloat16, BFloat16>};
#endif

}  // namespace asp
