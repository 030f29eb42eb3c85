// `torch.ops.asp`: stateless ops over the C API. Their fake kernels are in asp/ops/native.py.
//
// An op on a sparse weight has one overload for each format, such as `packed_linear.two_four`, and
// each op that returns one tensor has an `out` variant, such as `packed_linear.two_four_out`.
#include "bindings/torch_ops.h"

#include "bindings/products.h"

namespace asp {
namespace {

Tensor unpacked(Call call) {
  SparseWeight weight = call.weight();
  const int64_t outputs = call.integer(), inputs = call.integer();
  Tensor matrix = call.out();

  const Packed packed = weight.checked(outputs, inputs);
  void* data = prepare(matrix, weight.values.dtype, {outputs, inputs}, nullptr, {}, &weight);
  require_done(asp_unpack(&packed, data, torch::threads()));
  return matrix;
}

Tensor check_packed(Call call) {
  SparseWeight weight = call.weight();
  const int64_t outputs = call.integer(), inputs = call.integer();

  const Packed packed = weight.checked(outputs, inputs);
  require_done(asp_check(&packed, torch::threads()));
  return Tensor();
}

void require_matrix(Tensor& matrix) {
  matrix.describe();
  dtype_of(matrix);
  if (matrix.dim != 2) refuse("expected a matrix, got " + matrix.text() + ".");
}

// Returns whether the matrix fitted the format.
Tensor pack_into(Call call) {
  Tensor matrix = call.tensor();
  SparseWeight weight = call.weight();

  require_matrix(matrix);
  const Packed packed = weight.writable(matrix.sizes[0], matrix.sizes[1], matrix);
  weight.require_dtype_of(matrix);
  const Dense dense = {matrix.data(), matrix.strides[0], matrix.strides[1], torch::threads()};
  Tensor fits = Tensor::empty(torch::kBool, {});
  *static_cast<bool*>(fits.writable()) = asp_pack(&packed, &dense) == ASP_DONE;
  return fits;
}

Sparsify sparsifying(Tensor& matrix) {
  matrix.convert(matrix.dtype);
  Sparsify job = {};
  job.source = matrix.data(), job.packed.dtype = job.source_dtype = dtype_of(matrix);
  job.rows = matrix.sizes[0], job.columns = matrix.sizes[1], job.threads = torch::threads();
  return job;
}

Tensor best_two_four(Call call) {
  Tensor matrix = call.tensor(), masked = call.out();

  require_matrix(matrix);
  Sparsify job = sparsifying(matrix);
  job.masked = prepare(masked, matrix.dtype, matrix.shape(), nullptr, {&matrix});
  if (matrix.numel) require_done(asp_sparsify(&job));
  return masked;
}

// Packs `best_two_four(matrix)`, or its transpose, without the matrix in between.
Tensor sparsify_into(Call call) {
  Tensor matrix = call.tensor();
  SparseWeight weight = call.weight();
  const bool flips = call.flag();

  require_matrix(matrix);
  const Packed packed = weight.writable(matrix.sizes[flips], matrix.sizes[!flips], matrix);
  if (matrix.dtype != weight.values.dtype) matrix.convert(torch::kFloat32);
  Sparsify job = sparsifying(matrix);
  job.packed = packed, job.is_transposed = flips;
  require_done(asp_sparsify(&job));
  return Tensor();
}

// A weight's gradient in float32, as a matrix like `kept`, and zero where that is false.
Tensor kept_entries(Call call) {
  Tensor grad = call.tensor(), x = call.tensor(), kept = call.tensor();
  const Sizes weight_shape = call.integers();
  const Steps steps = call.steps();
  Tensor result = call.out();

  describe({&grad, &x, &kept});
  KeptGradient job = {dtype_of(x)};
  const Image& image = job.x_image = steps.over(x, weight_shape);
  const bool is_pointwise = image.kernel_height * image.kernel_width == 1;
  job.outputs = weight_shape[0], job.inputs = is_pointwise ? image.channels : matrix_inputs(image);
  if (grad.dtype != x.dtype || !x.numel || kept.dtype != torch::kBool ||
      grad.shape() != Sizes{x.sizes[0], job.outputs, image.out_height, image.out_width} ||
      kept.shape() != Sizes{job.outputs, job.inputs}) {
    refuse("a gradient of " + grad.text() + " does not fit the input " + x.text() +
           " and the mask " + kept.text() + ".");
  }
  kept.convert(torch::kBool);
  job.grad_image = Steps().over(grad, {1, job.outputs, 1, 1});
  job.result = static_cast<float*>(
      prepare(result, torch::kFloat32, kept.shape(), nullptr, {&grad, &x, &kept}));
  job.x = x.data(), job.grad = grad.data(), job.kept = kept.data<uint8_t>();
  job.tokens = grad.numel / job.outputs, job.threads = torch::threads();
  require_done(asp_kept_gradient(&job));
  return result;
}

// A size of 1 serves all.
AspHeads heads_of(Tensor& tensor) {
  if (tensor.sizes[3] > 1 && tensor.strides[3] != 1) tensor.convert(tensor.dtype);
  const auto stride = [&](int dim) { return tensor.sizes[dim] == 1 ? 0 : tensor.strides[dim]; };
  return {tensor.data<float>(), stride(0), stride(1), stride(2)};
}

// Operands are [batch, head, row, width], and the mask [batch, head, key, query].
Tensor attention(Call call) {
  Tensor q = call.tensor(), k = call.tensor(), v = call.tensor(), mask = call.optional_tensor();
  AspAttention job = {};
  job.scale = call.real(), job.is_causal = call.flag();
  Tensor y = call.out();

  describe({&q, &k, &v, &mask});
  const auto is_heads = [](const Tensor& each) {
    return each.dim == 4 && each.dtype == torch::kFloat32;
  };
  bool fits = is_heads(q) && is_heads(k) && is_heads(v) && v.has_shape(k.shape()) &&
              (!mask || is_heads(mask)) && q.sizes[0] == k.sizes[0] && q.sizes[3] == k.sizes[3] &&
              k.sizes[1] && q.sizes[1] % k.sizes[1] == 0;
  const Sizes scores = fits ? Sizes{q.sizes[0], q.sizes[1], k.sizes[2], q.sizes[2]} : Sizes{};
  for (int dim = 0; fits && mask && dim < 4; dim++)
    fits = mask.sizes[dim] == 1 || mask.sizes[dim] == scores[dim];
  if (!fits) {
    refuse("no attention takes the queries " + q.text() + ", keys " + k.text() + ", values " +
           v.text() + (mask ? " and mask " + mask.text() : "") + ".");
  }
  job.batches = scores[0], job.heads = scores[1], job.key_count = scores[2],
  job.query_count = scores[3];
  job.width = q.sizes[3], job.shared_heads = job.heads / k.sizes[1], job.threads = torch::threads();
  if (mask && mask.sizes[3] != job.query_count)
    mask.spread(mask.dtype, {mask.sizes[0], mask.sizes[1], mask.sizes[2], job.query_count});
  job.queries = heads_of(q), job.keys = heads_of(k), job.values = heads_of(v);
  if (mask) job.mask = heads_of(mask);
  job.y =
      static_cast<float*>(prepare(y, q.dtype, {job.batches, job.query_count, job.heads, job.width},
                                  nullptr, {&q, &k, &v, &mask}));
  if (y.numel) require_done(asp_attend(&job));
  return y;
}

template <Tensor (*op)(Call), Format format, bool has_out>
void boxed(torch::Value* stack, uint64_t, uint64_t results) {
  Tensor result = op({Arguments(stack), format, has_out});
  if (results) stack[0] = result.release();
}

class Library {
 public:
  explicit Library(Tags tags) : tags_(tags) {
    torch::succeed(torch::aoti_torch_library_init_fragment("asp", __FILE__, 0, &schemas_));
    torch::succeed(torch::aoti_torch_library_init_impl("asp", "CPU", __FILE__, 0, &kernels_[0]));
    // So that a GPU's tensor gets asp's message, and not the dispatcher's.
    torch::succeed(torch::aoti_torch_library_init_impl("asp", "CUDA", __FILE__, 0, &kernels_[1]));
  }

  template <Tensor (*op)(Call), Format format = ASP_TWO_FOUR>
  void define(const std::string& name, const std::string& signature) {
    define(name, signature, boxed<op, format, false>);
  }

  // Inductor plans the result's memory if the `out` variant is tagged. It passes all tensors first
  // and flattens lists, so only an op whose arguments are like that `is_flat`.
  template <Tensor (*op)(Call), Format format = ASP_TWO_FOUR>
  void define_with_out(const std::string& name, const std::string& arguments, bool is_flat) {
    define<op, format>(name, "(" + arguments + ") -> Tensor");
    // torch wants a tagged one to return `out`, and can trace no other that does.
    const bool is_tagged = is_flat && tags_.out >= 0;
    define(name + (name.find('.') == name.npos ? ".out" : "_out"),
           "(" + arguments + ", *, Tensor(a!) out) -> " + (is_tagged ? "Tensor(a!)" : "()"),
           boxed<op, format, true>, is_tagged);
  }

  void define(const std::string& name, const std::string& signature, torch::BoxedKernel kernel,
              bool is_tagged_out = false) {
    const std::string schema = name + signature;
    std::vector<int32_t> tags;
    if (tags_.compliant >= 0) tags.push_back(tags_.compliant);
    if (is_tagged_out) tags.push_back(tags_.out);
    torch::succeed(
        torch::torch_library_def_with_tags
            ? torch::torch_library_def_with_tags(schemas_, schema.c_str(), tags.data(), tags.size())
            : torch::aoti_torch_library_def(schemas_, schema.c_str()));
    for (const torch::Handle device : kernels_)
      torch::succeed(torch::torch_library_impl(device, name.c_str(), kernel, torch::kAbiVersion));
  }

 private:
  const Tags tags_;
  torch::Handle schemas_, kernels_[2];  // never freed: the ops last as long as the process
};

const std::string kSteps = "int[] shape, int[] stride, int[] padding, int[] dilation";

using Names = std::initializer_list<std::string>;

std::string tensors(Names names, const std::string& suffix = "") {
  std::string all;
  for (const std::string& name : names) all += "Tensor " + name + suffix + ", ";
  return all;
}

std::string linear_options(const std::string& suffix = "") {
  return "Tensor? bias" + suffix + ", int outputs" + suffix + ", int inputs" + suffix +
         ", str activation" + suffix;
}

template <Format format>
void define_products(Library& library, const std::string& overload, Names names) {
  library.define_with_out<packed_linear<false>, format>(
      "packed_linear." + overload, "Tensor x, " + tensors(names) + linear_options(), true);
  library.define_with_out<packed_convolution, format>(
      "packed_convolution." + overload,
      "Tensor x, " + tensors(names) + "Tensor? scale, Tensor? bias, Tensor? residual, " + kSteps +
          ", bool channels_last, str activation",
      false);
}

template <Format format>
void define_float_format(Library& library, const std::string& overload, Names names) {
  define_products<format>(library, overload, names);
  std::string written;
  char alias = 'a';
  for (const std::string& name : names)
    written += std::string(", Tensor(") + alias++ + "!) " + name;
  const std::string weight = tensors(names) + "int outputs, int inputs";
  library.define_with_out<unpacked, format>("unpacked." + overload, weight, true);
  library.define<check_packed, format>("check_packed." + overload, "(" + weight + ") -> ()");
  library.define<pack_into, format>("pack_into." + overload,
                                    "(Tensor matrix" + written + ") -> Tensor");
}

template <Format format>
void define_int8_format(Library& library, const std::string& overload, Names names) {
  define_products<format>(library, overload, names);
  library.define_with_out<packed_linear<true>, format>(
      "packed_linear_add." + overload,
      "Tensor x, " + tensors(names) + "Tensor residual, " + linear_options(), true);
  const auto linear = [&](const char* at) {
    return ", " + tensors(names, at) + linear_options(at);
  };
  const std::string two = "(Tensor x" + linear("0") + linear("1");
  library.define("packed_linear_pair." + overload, two + ") -> (Tensor, Tensor)",
                 packed_linears<format, 0, 1>);
  library.define("packed_linear_triple." + overload,
                 two + linear("2") + ") -> (Tensor, Tensor, Tensor)",
                 packed_linears<format, 0, 1, 2>);
}

}  // namespace

bool register_ops(void* libtorch, Tags tags) {
  void* const launcher = dlsym(libtorch, "GOMP_parallel");
  static bool is_registered = false;
  if (is_registered) return launcher;
  torch::resolve(libtorch);
  asp_use_team_launcher(launcher);

  Library library(tags);
  define_float_format<ASP_TWO_FOUR>(library, "two_four", {"values", "indices"});
  define_float_format<ASP_GENERAL>(library, "general", {"values", "indices", "counts", "starts"});
  // Inductor finds an `out` variant by its arguments' names, so no two formats may share theirs.
  define_int8_format<ASP_TWO_FOUR_INT8>(library, "two_four_int8",
                                        {"ranges", "codes", "indices_2bit", "shifts"});
  define_int8_format<ASP_EIGHT_SIXTEEN_INT8>(library, "eight_sixteen_int8",
                                             {"ranges", "codes", "indices_4bit", "shifts"});
  define_int8_format<ASP_DENSE_INT8>(library, "dense_int8", {"ranges", "codes", "shifts"});
  library.define_with_out<attention>(
      "attention", "Tensor q, Tensor k, Tensor v, Tensor? mask, float scale, bool is_causal", true);
  library.define_with_out<best_two_four>("best_two_four", "Tensor matrix", true);
  library.define<sparsify_into>(
      "sparsify_into",
      "(Tensor matrix, Tensor(a!) values, Tensor(b!) indices, bool is_transposed) -> ()");
  library.define_with_out<kept_entries>("kept_entries",
                                        "Tensor grad, Tensor x, Tensor kept, " + kSteps, false);
  is_registered = true;
  return launcher;
}

}  // namespace asp
