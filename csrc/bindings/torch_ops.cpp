// Defines `torch.ops.asp`, a set of stateless ops over asp's C API. Their fake kernels, which give
// torch the output shapes, are in asp/ops/native.py.
//
// A *packed* weight is a matrix [outputs, inputs] that is stored as a few tensors, in one of the
// *formats* that core/formats.h lists. An op on a packed weight has one overload for each format,
// such as `packed_linear.two_four`. Most ops that return one tensor also have an `out` variant,
// such as `packed_linear.two_four_out`.
//
// This file holds the schemas and the registration. The ops themselves are in the headers below.
#include "bindings/torch_ops.h"

#include <map>

#include "bindings/attention.h"
#include "bindings/indices.h"
#include "bindings/layer_norm.h"
#include "bindings/matmuls.h"
#include "bindings/packing.h"

namespace asp {
namespace {

// Runs an op, and stores its results' handles in `results` unless that is null.
using Kernel = void (*)(Arguments, torch::Value* results);

// Turns one of the functions above into a `Kernel`, for one format and one variant.
template <Tensor (*op)(Call), Format format, bool has_out>
void run_op_with_one_result(Arguments arguments, torch::Value* results) {
  Tensor result = op({arguments, format, has_out});
  if (results) *results = result.release();
}

// Adapts a kernel to the dispatcher's calling convention, in which results replace the arguments.
template <Kernel kernel>
void boxed(torch::Value* stack, uint64_t, uint64_t results) {
  // `false` means that the arguments are not borrowed: the dispatcher hands them over to the op.
  kernel(Arguments(stack, false), results ? stack : nullptr);
}

// An op's schema without its name, and its kernel in two forms. `boxed` is for the dispatcher.
// `kernel` is for `asp_call_op`, through which a model that AOTInductor has compiled (an *exported*
// model) calls the op. `has_out_tag` says to register it with torch's tag for `out` variants.
struct Op {
  std::string signature;
  Kernel kernel;
  torch::BoxedKernel boxed;
  bool has_out_tag;
};

// All ops, by their name and overload. The dispatcher and `asp_call_op` both use this list.
class Library {
 public:
  std::map<std::string, Op, std::less<>> ops;

  // Defines an op. If the op takes no packed weight, `format` is ignored.
  template <Tensor (*op)(Call), Format format = ASP_TWO_FOUR>
  void define(const std::string& name, const std::string& signature) {
    define_kernel<run_op_with_one_result<op, format, false>>(name, signature);
  }

  // Defines an op and its `out` variant. With `inductor_can_plan`, the variant gets torch's tag for
  // `out` variants. Inductor then calls the variant, and plans the result's memory itself. In such
  // a call, Inductor passes all tensors first and flattens lists. So set the flag only for an op
  // whose tensors come first and that has no lists.
  template <Tensor (*op)(Call), Format format = ASP_TWO_FOUR>
  void define_with_out(const std::string& name, const std::string& arguments,
                       bool inductor_can_plan) {
    define<op, format>(name, "(" + arguments + ") -> Tensor");
    define_kernel<run_op_with_one_result<op, format, true>>(
        name + (name.find('.') == name.npos ? ".out" : "_out"),
        "(" + arguments + ", *, Tensor(a!) out) -> ()", inductor_can_plan);
  }

  template <Kernel kernel>
  void define_kernel(const std::string& name, const std::string& signature,
                     bool has_out_tag = false) {
    ops[name] = {signature, kernel, boxed<kernel>, has_out_tag};
  }
};

const std::string kConvArguments = "int[] shape, int[] stride, int[] padding, int[] dilation";

// Returns the schema of a format's tensors, such as "Tensor values, Tensor indices, ". The suffix
// distinguishes the weights of an op that takes several.
std::string tensor_arguments(Format format, const std::string& suffix = "") {
  std::string all;
  for (const formats::Operand& operand : formats::kTraits[format].operands)
    all += "Tensor " + std::string(operand.name) + suffix + ", ";
  return all;
}

// Returns the schema of the arguments that follow the weight's tensors in a linear.
std::string linear_options(const std::string& suffix = "") {
  return "Tensor? bias" + suffix + ", int outputs" + suffix + ", int inputs" + suffix +
         ", str activation" + suffix;
}

// Returns the schema of the arguments that follow the weight's tensors in a convolution.
std::string convolution_options(const std::string& residual_type) {
  return "Tensor? scale, Tensor? bias, " + residual_type + " residual, " + kConvArguments +
         ", bool channels_last, str activation";
}

// Defines the two ops that every format has. The template arguments say that the linear takes no
// residual, and that the convolution does not overwrite its own. Here and below, the last argument
// of `define_with_out` is `inductor_can_plan`.
template <Format format>
void define_matmuls(Library& library, const std::string& overload) {
  const std::string x_and_weight = "Tensor x, " + tensor_arguments(format);
  library.define_with_out<packed_linear<false>, format>("packed_linear." + overload,
                                                        x_and_weight + linear_options(), true);
  library.define_with_out<packed_convolution<false>, format>(
      "packed_convolution." + overload, x_and_weight + convolution_options("Tensor?"), false);
}

// Defines the fused ops that the format supports: a linear plus a residual and a convolution that
// overwrites its residual (kAdd), and two or three linears of one input (kPair and kTriple).
template <Format format>
void define_fusions(Library& library, const std::string& overload) {
  constexpr int fusions = formats::kTraits[format].fusions;
  const auto linear = [](const char* suffix) {
    return ", " + tensor_arguments(format, suffix) + linear_options(suffix);
  };
  const std::string x_and_two_linears = "(Tensor x" + linear("0") + linear("1");
  if constexpr ((fusions & formats::kAdd) != 0) {
    library.define_with_out<packed_linear<true>, format>(
        "packed_linear_add." + overload,
        "Tensor x, " + tensor_arguments(format) + "Tensor residual, " + linear_options(), true);
    library.define<packed_convolution<true>, format>(
        "packed_convolution_in_place." + overload,
        "(Tensor x, " + tensor_arguments(format) + convolution_options("Tensor(a!)") + ") -> ()");
  }
  if constexpr ((fusions & formats::kPair) != 0) {
    library.define_kernel<packed_linears<format, 0, 1>>(
        "packed_linear_pair." + overload, x_and_two_linears + ") -> (Tensor, Tensor)");
  }
  if constexpr ((fusions & formats::kTriple) != 0) {
    library.define_kernel<packed_linears<format, 0, 1, 2>>(
        "packed_linear_triple." + overload,
        x_and_two_linears + linear("2") + ") -> (Tensor, Tensor, Tensor)");
  }
}

// Defines the ops that pack, unpack and check a format that is not quantized.
template <Format format>
void define_packing(Library& library, const std::string& overload) {
  std::string mutable_tensors;
  char alias = 'a';
  for (const formats::Operand& operand : formats::kTraits[format].operands)
    mutable_tensors += std::string(", Tensor(") + alias++ + "!) " + std::string(operand.name);
  const std::string weight = tensor_arguments(format) + "int outputs, int inputs";
  library.define_with_out<unpacked, format>("unpacked." + overload, weight, true);
  library.define<check_packed, format>("check_packed." + overload, "(" + weight + ") -> ()");
  library.define<pack_into, format>("pack_into." + overload,
                                    "(Tensor matrix" + mutable_tensors + ") -> Tensor");
}

template <Format format>
void define_format(Library& library) {
  const std::string overload = formats::kTraits[format].overload;
  define_matmuls<format>(library, overload);
  define_fusions<format>(library, overload);
  if constexpr (!formats::kTraits[format].is_quantized()) define_packing<format>(library, overload);
}

Library all_ops() {
  Library library;
#define ASP_DEFINE_OPS(format, ...) define_format<format>(library);
  ASP_FORMATS(ASP_DEFINE_OPS)
#undef ASP_DEFINE_OPS
  library.define_with_out<attention<false>>(
      "attention", "Tensor q, Tensor k, Tensor v, Tensor? mask, float scale, bool is_causal", true);
  library.define<attention<true>>(
      "unpadded_attention",
      "(Tensor q, Tensor k, Tensor v, Tensor starts, float scale, bool is_causal) -> Tensor");
  library.define_with_out<layer_norm>("layer_norm",
                                      "Tensor x, Tensor? weight, Tensor? bias, float eps", true);
  library.define_with_out<best_two_four>("best_two_four", "Tensor matrix", true);
  library.define<sparsify_into>(
      "sparsify_into",
      "(Tensor matrix, Tensor(a!) values, Tensor(b!) indices, bool is_transposed) -> ()");
  library.define_with_out<kept_entries>(
      "kept_entries", "Tensor grad, Tensor x, Tensor kept, " + kConvArguments, false);
  // This op writes token t's key and value to position slots[t] of the cache, `keys` and `values`.
  // That token then attends to the positions from firsts[t] to slots[t].
  library.define<cached_attention>(
      "cached_attention",
      "(Tensor q, Tensor k, Tensor v, Tensor(a!) keys, Tensor(b!) values, Tensor slots, "
      "Tensor firsts, float scale, float softcap) -> Tensor");
  library.define<checked_indices>("checked_indices",
                                  "(Tensor indices, SymInt size, bool wraps) -> Tensor");
  return library;
}

// What the ops need in the process that loaded them.
struct Host {
  Library library;
  bool has_threads;  // Whether torch's OpenMP runtime was found. If not, kernels use one thread.
};

// Returns the process's `Host`. The first call looks up torch's functions in `libtorch`, a handle
// from dlopen, and lets the kernels run on torch's OpenMP threads through GOMP_parallel.
const Host& host(void* libtorch) {
  static const Host found = [&] {
    torch::resolve(libtorch);
    void* const launcher = dlsym(libtorch, "GOMP_parallel");
    asp_use_team_launcher(launcher);
    return Host{all_ops(), launcher != nullptr};
  }();
  return found;
}

// `tags` has the values of torch's tags for PT2-compliant ops and for `out` variants. A value is
// negative if this torch lacks the tag. The library handles are never freed, because the ops must
// last as long as the process.
void register_with_dispatcher(const Library& library, Tags tags) {
  torch::Handle schemas, kernels[2];
  torch::require_success(torch::aoti_torch_library_init_fragment("asp", __FILE__, 0, &schemas));
  torch::require_success(
      torch::aoti_torch_library_init_impl("asp", "CPU", __FILE__, 0, &kernels[0]));
  // With a CUDA kernel registered, a GPU tensor gets asp's error message and not the dispatcher's.
  torch::require_success(
      torch::aoti_torch_library_init_impl("asp", "CUDA", __FILE__, 0, &kernels[1]));
  for (const auto& [name, op] : library.ops) {
    std::string schema = name + op.signature;
    std::vector<int32_t> op_tags;
    if (tags.compliant >= 0) op_tags.push_back(tags.compliant);
    if (op.has_out_tag && tags.out >= 0) {
      // torch requires a tagged variant to return `out`. But torch cannot trace an untagged variant
      // that returns `out`. So the schema returns nothing by default, and is changed only here.
      op_tags.push_back(tags.out);
      schema.replace(schema.rfind("()"), 2, "Tensor(a!)");
    }
    torch::require_success(torch::torch_library_def_with_tags
                               ? torch::torch_library_def_with_tags(schemas, schema.c_str(),
                                                                    op_tags.data(), op_tags.size())
                               : torch::aoti_torch_library_def(schemas, schema.c_str()));
    for (const torch::Handle device : kernels)
      torch::require_success(
          torch::torch_library_impl(device, name.c_str(), op.boxed, torch::kAbiVersion));
  }
}

}  // namespace

// The message of this thread's last error in an exported model, for Python to read.
std::string& last_failure() {
  thread_local std::string failure;
  return failure;
}

// Registers the ops with torch's dispatcher, once. Returns whether the kernels can use torch's
// threads.
bool register_ops(void* libtorch, Tags tags) {
  static bool is_registered = false;
  if (!is_registered) register_with_dispatcher(host(libtorch).library, tags);
  is_registered = true;
  return host(libtorch).has_threads;
}

}  // namespace asp

// Calls an op by name for an exported model, which AOTInductor has compiled to native code.
// `interface` is the version of the ops that the model was exported with. Returns null or an error
// message.
const char* asp_call_op(int64_t interface, const char* name, const uint64_t* arguments,
                        uint64_t* results) {
  try {
    const auto& ops = asp::host(RTLD_DEFAULT).library.ops;
    const auto found = ops.find(std::string_view(name));
    if (interface != asp::kKernelInterface || found == ops.end())
      return "the model was exported for another version of asp's kernels. Export it again.";
    // `true` means that the arguments are borrowed: the exported model still owns them.
    found->second.kernel(asp::Arguments(arguments, true), results);
    return nullptr;
  } catch (const std::exception& error) {
    return (asp::last_failure() = error.what()).c_str();
  }
}

// The input checks that are compiled into an exported model call this with their error message.
void asp_report_failure(const char* cause) { asp::last_failure() = cause; }
