// The part of torch's stable C ABI that asp's custom ops use, with C++ wrappers for it. The
// functions are declared here and looked up at load time, so building needs no torch, and one
// binary works with every torch from 2.11 on.
#pragma once

#include <dlfcn.h>
#include <stdint.h>
#include <string.h>

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace asp::torch {

using Handle = void*;    // An opaque pointer to one of torch's objects, such as a tensor.
using Value = uint64_t;  // One argument or result of a boxed call.
// A *boxed* kernel reads its arguments from the dispatcher's stack, and writes its results there.
using BoxedKernel = void (*)(Value* stack, uint64_t arguments, uint64_t results);
using Sizes = std::vector<int64_t>;

// The version of the calling convention that the kernels ask torch to use. It is older than any
// torch that asp supports, which is fine, because torch keeps supporting earlier conventions.
constexpr uint64_t kAbiVersion = uint64_t{2} << 56 | uint64_t{10} << 48;  // torch 2.10
// The value of c10::DeviceType::CPU.
constexpr int32_t kCpu = 0;
// The values of c10::ScalarType.
enum ScalarType : int32_t {
  kUInt8 = 0,
  kInt8 = 1,
  kInt32 = 3,
  kInt64 = 4,
  kFloat16 = 5,
  kFloat32 = 6,
  kFloat64 = 7,
  kBool = 11,
  kBFloat16 = 15
};

// The name and the parameter types of each required function. They all return 0 for success.
#define ASP_TORCH_FUNCTIONS(F)                                                              \
  F(aoti_torch_library_init_fragment, const char*, const char*, uint32_t, Handle*)          \
  F(aoti_torch_library_init_impl, const char*, const char*, const char*, uint32_t, Handle*) \
  F(aoti_torch_library_def, Handle, const char*)                                            \
  F(torch_library_impl, Handle, const char*, BoxedKernel, uint64_t)                         \
  F(aoti_torch_delete_tensor_object, Handle)                                                \
  F(aoti_torch_get_dim, Handle, int64_t*)                                                   \
  F(aoti_torch_get_sizes, Handle, const int64_t**)                                          \
  F(aoti_torch_get_strides, Handle, const int64_t**)                                        \
  F(aoti_torch_get_dtype, Handle, ScalarType*)                                              \
  F(aoti_torch_get_device_type, Handle, int32_t*)                                           \
  F(aoti_torch_get_storage_size, Handle, int64_t*)                                          \
  F(aoti_torch_get_storage_offset, Handle, int64_t*)                                        \
  F(aoti_torch_empty_strided, int64_t, const int64_t*, const int64_t*, ScalarType, int32_t, \
    int32_t, Handle*)                                                                       \
  F(aoti_torch_copy_, Handle, Handle, int32_t)                                              \
  F(torch_get_const_data_ptr, Handle, const void**)                                         \
  F(torch_get_mutable_data_ptr, Handle, void**)                                             \
  F(torch_get_num_threads, uint32_t*)                                                       \
  F(torch_list_size, Handle, size_t*)                                                       \
  F(torch_list_get_item, Handle, size_t, Value*)                                            \
  F(torch_delete_list, Handle)                                                              \
  F(torch_string_c_str, Handle, const char**)                                               \
  F(torch_delete_string, Handle)

#define ASP_DECLARE(name, ...) inline int32_t (*name)(__VA_ARGS__);
ASP_TORCH_FUNCTIONS(ASP_DECLARE)
// This one is optional, because it is new in torch 2.12.
ASP_DECLARE(torch_library_def_with_tags, Handle, const char*, const int32_t*, int32_t)
#undef ASP_DECLARE

// Looks the functions up in `libtorch`, a handle from dlopen. Throws if a required one is missing.
inline void resolve(void* libtorch) {
#define ASP_FIND(name) (name = reinterpret_cast<decltype(name)>(dlsym(libtorch, #name)))
#define ASP_REQUIRE(name, ...) \
  if (!ASP_FIND(name))         \
    throw std::runtime_error("this version of torch is too old: it has no function " #name);
  ASP_TORCH_FUNCTIONS(ASP_REQUIRE)
  ASP_FIND(torch_library_def_with_tags);
#undef ASP_REQUIRE
#undef ASP_FIND
}

inline void require_success(int32_t error) {
  if (error) throw std::runtime_error("a call from asp's kernels into torch's C API failed");
}

inline int64_t threads() {
  uint32_t count;
  require_success(torch_get_num_threads(&count));
  return count;
}

inline std::string to_string(const Sizes& sizes) {
  std::string all;
  for (const int64_t size : sizes) all += (all.empty() ? "" : ", ") + std::to_string(size);
  return "[" + all + "]";
}

inline std::string to_string(ScalarType dtype) {
  static const char* const names[] = {"uint8", "int8",    "int16",   "int32",
                                      "int64", "float16", "float32", "float64"};
  if (dtype <= kFloat64) return names[dtype];
  return dtype == kBool ? "bool" : dtype == kBFloat16 ? "bfloat16" : "a complex or narrow dtype";
}

inline int64_t element_size(ScalarType dtype) {
  if (dtype == kInt64 || dtype == kFloat64) return 8;
  if (dtype == kInt32 || dtype == kFloat32) return 4;
  return dtype == kFloat16 || dtype == kBFloat16 ? 2 : 1;
}

// A torch tensor. It can also be *absent*, for an optional argument that is None, and then converts
// to false. It frees its handle unless it was constructed with `is_borrowed`.
//
// The public fields are valid only after `read_metadata`. The constructor cannot call that
// function, because it may throw. An exception at that point would leak the op's later arguments,
// which are still on the dispatcher's stack.
class Tensor {
 public:
  ScalarType dtype = kUInt8;
  int64_t dim = 0, numel = 1;
  int64_t span = 1;  // The number of elements from the first one to the last, inclusive.
  const int64_t *sizes = nullptr, *strides = nullptr;

  Tensor() : Tensor(nullptr) {}
  explicit Tensor(Handle handle, bool is_borrowed = false) : handle_(handle, {is_borrowed}) {}
  explicit operator bool() const { return handle_ != nullptr; }
  Sizes shape() const { return Sizes(sizes, sizes + dim); }
  bool has_shape(const Sizes& wanted) const {
    return std::equal(wanted.begin(), wanted.end(), sizes, sizes + dim);
  }
  std::string to_string() const {
    return torch::to_string(dtype) + " " + torch::to_string(shape());
  }
  // Gives up ownership of the handle, and returns it as an op's result.
  Value release() { return reinterpret_cast<Value>(handle_.release()); }

  // Allocates an uninitialized CPU tensor. Null strides mean contiguous.
  static Tensor empty(ScalarType dtype, const Sizes& sizes, const int64_t* strides = nullptr) {
    Sizes contiguous(strides ? 0 : sizes.size(), 1);
    for (int64_t axis = int64_t(contiguous.size()) - 2; axis >= 0; axis--)
      contiguous[axis] = uint64_t(contiguous[axis + 1]) * std::max<int64_t>(sizes[axis + 1], 1);
    strides = strides ? strides : contiguous.data();
    Handle handle;
    if (aoti_torch_empty_strided(sizes.size(), sizes.data(), strides, dtype, kCpu, 0, &handle))
      throw std::bad_alloc();
    Tensor tensor(handle);
    tensor.read_metadata();
    return tensor;
  }

  // Fills the public fields. Throws if the tensor is not on the CPU, or if its storage is too small
  // for its shape.
  void read_metadata() {
    if (!handle_) return;
    int32_t device;
    int64_t storage_bytes, offset;
    require_success(aoti_torch_get_device_type(get(), &device));
    if (device != kCpu) {
      throw std::invalid_argument(
          "asp's kernels run on the CPU, but a tensor is on another device. Move the model and its "
          "inputs to the CPU, or call asp.unpack(model) to get dense weights.");
    }
    require_success(aoti_torch_get_dim(get(), &dim) | aoti_torch_get_dtype(get(), &dtype) |
                    aoti_torch_get_sizes(get(), &sizes) | aoti_torch_get_strides(get(), &strides) |
                    aoti_torch_get_storage_size(get(), &storage_bytes) |
                    aoti_torch_get_storage_offset(get(), &offset));
    for (int64_t axis = 0; axis < dim; axis++)
      numel *= sizes[axis], span += (sizes[axis] - 1) * strides[axis];
    if (numel && (offset + span) * element_size(dtype) > storage_bytes)
      throw std::invalid_argument("the storage of a tensor (" + to_string() + ") was released.");
    require_success(torch_get_const_data_ptr(get(), &address_));
  }

  // Returns whether the tensor has the `wanted` strides, or is contiguous if `wanted` is null.
  bool has_strides(const int64_t* wanted) const {
    for (int64_t axis = dim - 1, contiguous_stride = 1; axis >= 0 && numel;
         contiguous_stride *= sizes[axis--]) {
      if (sizes[axis] > 1 && strides[axis] != (wanted ? wanted[axis] : contiguous_stride))
        return false;
    }
    return true;
  }

  bool is_contiguous() const { return has_strides(nullptr); }

  // Returns whether the tensor is contiguous and has this dtype and this shape.
  bool is(ScalarType wanted, const int64_t* shape, int64_t dims) const {
    return dtype == wanted && is_contiguous() &&
           std::equal(shape, shape + dims, sizes, sizes + dim);
  }
  bool is(ScalarType wanted, std::initializer_list<int64_t> shape) const {
    return is(wanted, shape.begin(), shape.size());
  }

  // Replaces the tensor with a copy, unless it already has this dtype and these strides. Null
  // strides mean contiguous.
  void convert(ScalarType to, const int64_t* wanted = nullptr) {
    if (dtype == to && has_strides(wanted)) return;
    copy_and_broadcast(to, shape(), wanted);
  }

  // Replaces the tensor with a copy that is broadcast to `sizes`.
  void copy_and_broadcast(ScalarType to, const Sizes& sizes, const int64_t* strides = nullptr) {
    Tensor copy = empty(to, sizes, strides);
    copy.copy_from(*this);
    *this = std::move(copy);
  }

  void copy_from(const Tensor& source) {
    // The last argument is `non_blocking`.
    require_success(aoti_torch_copy_(get(), source.get(), false));
  }

  // Returns the address for reading, or null for an absent tensor.
  template <class Element = void>
  const Element* data() const {
    return static_cast<const Element*>(address_);
  }

  // Returns the address for writing. It may differ from the earlier `data()`, because torch copies
  // a copy-on-write tensor at this point.
  void* writable() {
    void* address;
    require_success(torch_get_mutable_data_ptr(get(), &address));
    address_ = address;
    return address;
  }

  // Returns whether the two tensors' ranges of addresses intersect.
  bool overlaps(const Tensor& other) const {
    if (!other || !numel || !other.numel) return false;
    const uintptr_t start = reinterpret_cast<uintptr_t>(data()),
                    other_start = reinterpret_cast<uintptr_t>(other.data());
    return start < other_start + other.span * element_size(other.dtype) &&
           other_start < start + span * element_size(dtype);
  }

 private:
  struct Delete {
    bool is_borrowed;
    void operator()(Handle handle) const {
      if (!is_borrowed) aoti_torch_delete_tensor_object(handle);
    }
  };
  Handle get() const { return handle_.get(); }
  std::unique_ptr<void, Delete> handle_;
  const void* address_ = nullptr;
};

// Reads an op's arguments in order. Each method takes the next argument as the type that it names.
//
// The dispatcher passes ownership of the arguments to the op. So an op must take all of them before
// it does anything that can throw, or the rest would leak.
//
// A model from `asp.export`, which AOTInductor compiles to native code, bypasses the dispatcher and
// sets `are_borrowed`. It keeps ownership and passes plain C values: a string is a C string, and a
// list is an address followed by a length.
class Arguments {
 public:
  Arguments(const Value* stack, bool are_borrowed) : next_(stack), are_borrowed_(are_borrowed) {}

  int64_t integer() { return *next_++; }
  double floating() {
    double value;
    memcpy(&value, next_++, sizeof value);
    return value;
  }
  bool flag() { return *next_++ & 0xff; }

  Tensor tensor() {
    const Handle tensor = handle();
    // While a model decodes, streaming its weights evicts their metadata from the caches. Nothing
    // waits for this call's result, so the cache misses of all of an op's tensors overlap.
    int64_t unused;
    if (are_borrowed_ && tensor) aoti_torch_get_storage_size(tensor, &unused);
    return Tensor(tensor, are_borrowed_);
  }

  Tensor optional_tensor() {
    if (are_borrowed_) return tensor();
    // The dispatcher passes null for None, or else a heap cell that holds the tensor's handle.
    const std::unique_ptr<Value> box(static_cast<Value*>(handle()));
    return Tensor(box ? reinterpret_cast<Handle>(*box) : nullptr);
  }

  Sizes integers() {
    const Handle list = handle();
    if (are_borrowed_)
      return Sizes(static_cast<int64_t*>(list), static_cast<int64_t*>(list) + integer());
    size_t count = 0;
    torch_list_size(list, &count);
    Sizes all(count);
    for (size_t i = 0; i < count; i++)
      torch_list_get_item(list, i, reinterpret_cast<Value*>(&all[i]));
    torch_delete_list(list);
    return all;
  }

  std::string string() {
    const Handle string = handle();
    if (are_borrowed_) return static_cast<const char*>(string);
    const char* characters = "";
    torch_string_c_str(string, &characters);
    std::string copy(characters);
    torch_delete_string(string);
    return copy;
  }

 private:
  Handle handle() { return reinterpret_cast<Handle>(*next_++); }
  const Value* next_;
  bool are_borrowed_;
};

}  // namespace asp::torch
