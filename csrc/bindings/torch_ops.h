#pragma once

#include <stdint.h>

#include <string>

namespace asp {

// Exported models name it. Raise it when an op's arguments or meaning, or a layout, changes.
constexpr int64_t kKernelInterface = 1;

// Values of torch.Tag, which differ between versions. Negative for a tag that this torch lacks.
struct Tags {
  int32_t compliant = -1, out = -1;
};

// Defines `torch.ops.asp.*`, once for the process. `libtorch` is a handle from dlopen. Returns
// whether the kernels found torch's thread pool, and throws if this torch is too old.
bool register_ops(void* libtorch, Tags tags);

// Why this thread's last `asp_call_op` failed. torch 2.11 does not pass that on.
std::string& last_failure();

}  // namespace asp

// How an exported model calls an op, past the dispatcher and with or without Python. Returns null,
// or the cause of its failure. The caller keeps the arguments and owns the results.
//
// An argument is one word: a tensor's handle or null, an integer, a double's bits, or a C string.
// A list of integers is two: its address and its length.
extern "C" __attribute__((visibility("default"))) const char* asp_call_op(int64_t interface,
                                                                          const char* name,
                                                                          const uint64_t* arguments,
                                                                          uint64_t* results);
