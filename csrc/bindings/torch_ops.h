// The entry points of torch_ops.cpp, which defines the ops `torch.ops.asp.*`. The Python module
// uses them to register the ops. An *exported model*, which AOTInductor has compiled to native
// code, uses them to call the ops.
#pragma once

#include <stdint.h>

#include <string>

namespace asp {

// The version of the ops, which every exported model records. Raise it when an op's arguments, an
// op's meaning or the layout of a compressed weight changes. Older exports are then rejected.
constexpr int64_t kKernelInterface = 3;

// The integer values of two members of torch.Tag, which differ between versions of torch.
// `compliant` is pt2_compliant_tag, and `out` is the tag that marks an op's `out` variant. A value
// is negative if this torch does not have the tag.
struct Tags {
  int32_t compliant = -1, out = -1;
};

// Defines `torch.ops.asp.*`, once for the process. `libtorch` is a handle from dlopen. Returns
// whether torch has an OpenMP thread pool for the kernels to share. Throws if torch is too old.
bool register_ops(void* libtorch, Tags tags);

// The error message of this thread's last failure in an exported model. It is kept because
// torch 2.11 drops the message of an exception that an exported model throws.
std::string& last_failure();

}  // namespace asp

// Calls an op by name, without the dispatcher or Python. Exported models use it, and pass the
// kKernelInterface that they were exported with as `interface`. Returns null for success, or else
// an error message. The caller keeps ownership of the arguments, and owns the results.
//
// Each argument is one 64-bit word: a tensor's handle or null, an integer, the bits of a double, or
// a C string. A list of integers is two words: its address and its length.
extern "C" __attribute__((visibility("default"))) const char* asp_call_op(int64_t interface,
                                                                          const char* name,
                                                                          const uint64_t* arguments,
                                                                          uint64_t* results);

// Records why an exported model is about to throw, so that Python can read it from `last_failure`.
extern "C" __attribute__((visibility("default"))) void asp_report_failure(const char* cause);
