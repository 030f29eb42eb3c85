// The part of torch's stable C ABI that the ops use. It is declared here and looked up at load,
// so the build needs no torch, and one binary serves every version from 2.11 on.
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

using Handle = void*;
using Value = uint64_t;  // one argument or result of a boxed call
using BoxedKernel = void (*)(Value* stack, uint64_t arguments, uint64_t results);
using Sizes = std::vector<int64_t>;

constexpr uint64_t kAbiVersion = uint64_t{2} << 56 | uint64_t{10} << 48;
constexpr int32_t kCpu = 0;
enum Scalar : int32_t {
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

// Each returns 0 for success.
#define ASP_TORCH_FUNCTIONS(F)                                                                   \
  F(aoti_torch_library_init_fragment, const char*, const char*, uint32_t, Handle*)               \
  F(aoti_torch_library_init_impl, const char*, const char*, const char*, uint32_t, Handle*)      \
  F(aoti_torch_library_def, Handle, const char*)                                                 \
  F(torch_library_impl, Handle, const char*, BoxedKernel, uint64_t)                              \
  F(aoti_torch_delete_tensor_object, Handle)                                                     \
  F(aoti_torch_get_dim, Handle, int64_t*)                                                        \
  F(aoti_torch_get_sizes, Handle, const int64_t**)                                               \
  F(aoti_torch_get_strides, Handle, const int64_t**)                                             \
  F(aoti_torch_get_dtype, Handle, Scalar*)                                                       \
  F(aoti_torch_get_device_type, Handle, int32_t*)                                                \
  F(aoti_torch_get_storage_size, Handle, int64_t*)                                               \
  F(aoti_torch_get_storage_offset, Handle, int64_t*)                                             \
  F(aoti_torch_empty_strided, int64_t, const int64_t*, const int64_t*, Scalar, int32_t, int32_t, \
    Handle*)                                                                                     \
  F(aoti_torch_copy_, Handle, Handle, int32_t)                                                   \
  F(torch_get_const_data_ptr, Handle, const void**)                                              \
  F(torch_get_mutable_data_ptr, Handle, void**)                                                  \
  F(torch_get_num_threads, uint32_t*)                                                            \
  F(torch_list_size, Handle, size_t*)                                                            \
  F(torch_list_get_item, Handle, size_t, Value*)                                                 \
  F(torch_delete_list, Handle)                                                                   \
  F(torch_string_c_str, Handle, const char**)                                                    \
  F(torch_delete_string, Handle)

#define ASP_DECLARE(name, ...) inline int32_t (*name)(__VA_ARGS__);
ASP_TORCH_FUNCTIONS(ASP_DECLARE)
ASP_DECLARE(torch_library_def_with_tags, Handle, const char*, const int32_t*, int32_t)  // 2.12
#undef ASP_DECLARE

inline void resolve(void* libtorch) {
#define ASP_FIND(name) (name = reinterpret_cast<decltype(name)>(dlsym(libtorch, #name)))
#define ASP_REQUIRE(name, ...) \
  if (!ASP_FIND(name)) throw std::runtime_error("this torch lacks " #name);
  ASP_TORCH_FUNCTIONS(ASP_REQUIRE)
  ASP_FIND(torch_library_def_with_tags);
#undef ASP_REQUIRE
#undef ASP_FIND
}

inline void succeed(int32_t error) {
  if (error) throw std::runtime_error("a call from asp's kernels into torch failed");
}

inline int64_t threads() {
  uint32_t count;
  succeed(torch_get_num_threads(&count));
  return count;
}

inline std::string text(const Sizes& sizes) {
  std::string all;
  for (const int64_t size : sizes) all += (all.empty() ? "" : ", ") + std::to_string(size);
  return "[" + all + "]";
}

inline std::string text(Scalar dtype) {
  static const char* const names[] = {"uint8", "int8",    "int16",   "int32",
                                      "int64", "float16", "float32", "float64"};
  if (dtype <= kFloat64) return names[dtype];
  return dtype == kBool ? "bool" : dtype == kBFloat16 ? "bfloat16" : "a complex or narrow dtype";
}

inline int64_t bytes_of(Scalar dtype) {
  if (dtype == kInt64 || dtype == kFloat64) return 8;
  if (dtype == kInt32 || dtype == kFloat32) return 4;
  return dtype == kFloat16 || dtype == kBFloat16 ? 2 : 1;
}

// Owns its handle, unless that `is_lent`. Only `describe` fills the fields, since nothing may throw
// while a call's arguments are still being taken off the stack.
class Tensor {
 public:
  Scalar dtype = kUInt8;
  int64_t dim = 0, numel = 1;
  int64_t span = 1;  // elements from the first to the last, inclusive
  const int64_t *sizes = nullptr, *strides = nullptr;

  Tensor() : Tensor(nullptr) {}
  explicit Tensor(Handle handle, bool is_lent = false) : handle_(handle, {is_lent}) {}
  explicit operator bool() const { return handle_ != nullptr; }
  Sizes shape() const { return Sizes(sizes, sizes + dim); }
  bool has_shape(const Sizes& wanted) const {
    return std::equal(wanted.begin(), wanted.end(), sizes, sizes + dim);
  }
  std::string text() const { return torch::text(dtype) + " " + torch::text(shape()); }
  Value release() { return reinterpret_cast<Value>(handle_.release()); }

  static Tensor empty(Scalar dtype, const Sizes& sizes, const int64_t* strides = nullptr) {
    Sizes contiguous(strides ? 0 : sizes.size(), 1);
    for (int64_t at = int64_t(contiguous.size()) - 2; at >= 0; at--)
      contiguous[at] = uint64_t(contiguous[at + 1]) * std::max<int64_t>(sizes[at + 1], 1);
    strides = strides ? strides : contiguous.data();
    Handle handle;
    if (aoti_torch_empty_strided(sizes.size(), sizes.data(), strides, dtype, kCpu, 0, &handle))
      throw std::bad_alloc();
    Tensor tensor(handle);
    tensor.describe();
    return tensor;
  }

  void describe() {
    if (!handle_) return;
    int32_t device;
    int64_t room, offset;
    succeed(aoti_torch_get_device_type(get(), &device));
    if (device != kCpu) {
      throw std::invalid_argument(
          "asp's kernels run on the CPU, and a tensor is on another device. Move it back, or call "
          "asp.unpack(model).");
    }
    succeed(aoti_torch_get_dim(get(), &dim) | aoti_torch_get_dtype(get(), &dtype) |
            aoti_torch_get_sizes(get(), &sizes) | aoti_torch_get_strides(get(), &strides) |
            aoti_torch_get_storage_size(get(), &room) |
            aoti_torch_get_storage_offset(get(), &offset));
    for (int64_t at = 0; at < dim; at++) numel *= sizes[at], span += (sizes[at] - 1) * strides[at];
    if (numel && (offset + span) * bytes_of(dtype) > room)
      throw std::invalid_argument("the memory of a tensor, " + text() + ", was released.");
    succeed(torch_get_const_data_ptr(get(), &address_));
  }

  // Whether it has these strides, or by default is contiguous.
  bool is_laid_out(const int64_t* wanted = nullptr) const {
    for (int64_t at = dim - 1, run = 1; at >= 0 && numel; run *= sizes[at--]) {
      if (sizes[at] > 1 && strides[at] != (wanted ? wanted[at] : run)) return false;
    }
    return true;
  }

  bool is(Scalar wanted, const int64_t* shape, int64_t dims) const {
    return dtype == wanted && is_laid_out() && std::equal(shape, shape + dims, sizes, sizes + dim);
  }
  bool is(Scalar wanted, std::initializer_list<int64_t> shape) const {
    return is(wanted, shape.begin(), shape.size());
  }

  // Becomes a copy, unless it has this dtype and these strides.
  void convert(Scalar to, const int64_t* wanted = nullptr) {
    if (dtype == to && is_laid_out(wanted)) return;
    spread(to, shape(), wanted);
  }

  // Becomes a copy, broadcast to these sizes.
  void spread(Scalar to, const Sizes& sizes, const int64_t* strides = nullptr) {
    Tensor copy = empty(to, sizes, strides);
    copy.fill(*this);
    *this = std::move(copy);
  }

  void fill(const Tensor& source) { succeed(aoti_torch_copy_(get(), source.get(), false)); }

  // Null for an absent tensor. Unlike `writable`, it does not count as a write.
  template <class Element = void>
  const Element* data() const {
    return static_cast<const Element*>(address_);
  }

  void* writable() {
    void* address;
    succeed(torch_get_mutable_data_ptr(get(), &address));
    address_ = address;
    return address;
  }

  bool overlaps(const Tensor& other) const {
    if (!other || !numel || !other.numel) return false;
    const uintptr_t own = reinterpret_cast<uintptr_t>(data()),
                    theirs = reinterpret_cast<uintptr_t>(other.data());
    return own < theirs + other.span * bytes_of(other.dtype) &&
           theirs < own + span * bytes_of(dtype);
  }

 private:
  struct Delete {
    bool is_lent;
    void operator()(Handle handle) const {
      if (!is_lent) aoti_torch_delete_tensor_object(handle);
    }
  };
  Handle get() const { return handle_.get(); }
  std::unique_ptr<void, Delete> handle_;
  const void* address_ = nullptr;
};

// The dispatcher gives a kernel its arguments to own, so it takes all of them, in order, before
// anything can throw. An exported model lends them, as plain C values: see `asp_call_op`.
class Arguments {
 public:
  Arguments(const Value* stack, bool are_lent) : next_(stack), are_lent_(are_lent) {}

  int64_t integer() { return *next_++; }
  double real() {
    double value;
    memcpy(&value, next_++, sizeof value);
    return value;
  }
  bool flag() { return *next_++ & 0xff; }
  Tensor tensor() { return Tensor(handle(), are_lent_); }

  Tensor optional_tensor() {
    if (are_lent_) return tensor();
    const std::unique_ptr<Value> box(static_cast<Value*>(handle()));
    return Tensor(box ? reinterpret_cast<Handle>(*box) : nullptr);
  }

  Sizes integers() {
    const Handle list = handle();
    if (are_lent_)
      return Sizes(static_cast<int64_t*>(list), static_cast<int64_t*>(list) + integer());
    size_t count = 0;
    torch_list_size(list, &count);
    Sizes all(count);
    for (size_t at = 0; at < count; at++)
      torch_list_get_item(list, at, reinterpret_cast<Value*>(&all[at]));
    torch_delete_list(list);
    return all;
  }

  std::string text() {
    const Handle string = handle();
    if (are_lent_) return static_cast<const char*>(string);
    const char* characters = "";
    torch_string_c_str(string, &characters);
    std::string copy(characters);
    torch_delete_string(string);
    return copy;
  }

 private:
  Handle handle() { return reinterpret_cast<Handle>(*next_++); }
  const Value* next_;
  bool are_lent_;
};

}  // namespace asp::torch
