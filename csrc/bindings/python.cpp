// The Python module asp._C. It takes addresses and sizes as integers and includes no torch
// header, so one binary serves every torch version. It trusts its callers in asp/.
#define Py_LIMITED_API 0x030A0000
#include <Python.h>
#include <string.h>

#include "codec/bitmask.h"
#include "core/problem.h"
#include "core/runtime.h"

static_assert(sizeof(void*) == sizeof(int64_t), "asp's kernels need a 64-bit platform");

namespace asp {
namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
  bool (*is_supported)();
};

// The fastest first.
const InstructionSet kInstructionSets[] = {
#ifdef ASP_X86
    {"avx512", &kernels_avx512,
     []() -> bool {
       return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
              __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
     }},
    {"avx2", &kernels_avx2,
     []() -> bool {
       return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
              __builtin_cpu_supports("bmi2");
     }},
#endif
    {"portable", &kernels_portable, [] { return true; }},
};

const Kernels* active = &kernels_portable;

// Reads one integer argument into each word of `words`.
template <class Words>
bool parse(PyObject* const* arguments, Py_ssize_t count, Words& words) {
  int64_t values[sizeof(Words) / sizeof(int64_t)];
  if (count * sizeof(int64_t) != sizeof values) {
    PyErr_Format(PyExc_TypeError, "expected %zu integers, got %zd: rebuild asp's extension",
                 sizeof values / sizeof(int64_t), count);
    return false;
  }
  for (Py_ssize_t i = 0; i < count; i++) {
    values[i] = PyLong_AsLongLong(arguments[i]);
    if (values[i] == -1 && PyErr_Occurred()) return false;
  }
  memcpy(&words, values, sizeof words);
  return true;
}

// Runs `Call::run` without the GIL. Returns False if the weights were not 2:4.
template <class Call>
PyObject* released(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  Call call;
  if (!parse(arguments, count, call)) return nullptr;
  const Kernels& kernels = *active;
  PyThreadState* state = PyEval_SaveThread();
  const Status status = call.run(kernels);
  PyEval_RestoreThread(state);
  return status == kOutOfMemory ? PyErr_NoMemory() : PyBool_FromLong(status == kDone);
}

template <class Job, Status (*Kernels::*kernel)(const Job&)>
struct Run {
  Job job;
  Status run(const Kernels& kernels) const { return (kernels.*kernel)(job); }
};

struct Convolve {
  Product product;
  Image image;
  Status run(const Kernels& kernels) const { return kernels.convolve(product, image); }
};

struct Pack {
  Packed packed;
  Dense dense;
  Status run(const Kernels& kernels) const {
    return packed.format == kTwoFour ? kernels.pack_two_four(packed, dense)
                                     : pack_general(packed, dense);
  }
};

template <Status (*convert)(const Packed&, const Dense&)>
struct Convert {
  Packed packed;
  Dense dense;
  Status run(const Kernels&) const { return convert(packed, dense); }
};

struct ApplyMask {
  void* weight;
  const uint8_t* kept;
  int64_t count, bytes, threads;
  Status run(const Kernels& kernels) const {
    kernels.apply_mask(weight, kept, count, bytes, threads);
    return kDone;
  }
};

struct BestMask {
  const float* scores;
  uint8_t* kept;
  int64_t rows, columns, threads;
  Status run(const Kernels& kernels) const {
    kernels.best_mask(scores, kept, rows, columns, threads);
    return kDone;
  }
};

struct BestRowMask {
  const float* scores;
  uint8_t* kept;
  int64_t groups, threads;
  Status run(const Kernels& kernels) const {
    kernels.best_row_mask(scores, kept, groups, threads);
    return kDone;
  }
};

struct MarkNonzero {
  Bitmasked job;
  uint64_t significant;
  Status run(const Kernels&) const { return mark_nonzero(job, significant); }
};

template <Status (*move)(const Bitmasked&)>
struct MoveMarked {
  Bitmasked job;
  Status run(const Kernels&) const { return move(job); }
};

// A hash of `windows` cache lines spread over a buffer, or of all of a small one.
PyObject* fingerprint(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  struct {
    const char* data;
    int64_t bytes, windows;
  } sample;
  if (!parse(arguments, count, sample)) return nullptr;
  const int64_t lines = ceil_div(sample.bytes, kCacheLine), windows = lesser(sample.windows, lines);
  const auto place_of = [&](int64_t window) -> int64_t {
    // Jittered, or every window could fall on the same columns of a matrix.
    const int64_t first = lines * window / windows,
                  choices = lines * (window + 1) / windows - first;
    return (first + (((window * 0x9e3779b9ull & 0xffffffff) * choices) >> 32)) * kCacheLine;
  };
  // Nothing else reads the dense weight, so every window misses the cache: ask for all at once.
  for (int64_t window = 0; window < windows; window++)
    __builtin_prefetch(sample.data + place_of(window));
  uint64_t hash = 0;
  for (int64_t window = 0; window < windows; window++) {
    const int64_t at = place_of(window);
    uint64_t words[kCacheLine / 8] = {};
    if (at + kCacheLine <= sample.bytes) {
      memcpy(words, sample.data + at, kCacheLine);
    } else {
      memcpy(words, sample.data + at, sample.bytes - at);
    }
    for (const uint64_t word : words) {
      hash = (hash ^ word) * 0x9e3779b97f4a7c15ull;
      hash ^= hash >> 29;
    }
  }
  return PyLong_FromUnsignedLongLong(hash);
}

PyObject* instruction_sets(PyObject*, PyObject*) {
  PyObject* names = PyList_New(0);
  for (const InstructionSet& set : kInstructionSets) {
    if (!names || !set.is_supported()) continue;
    PyObject* name = PyUnicode_FromString(set.name);
    if (!name || PyList_Append(names, name) != 0) Py_CLEAR(names);
    Py_XDECREF(name);
  }
  return names;
}

PyObject* use_instruction_set(PyObject*, PyObject* arguments) {
  const char* name;
  if (!PyArg_ParseTuple(arguments, "s", &name)) return nullptr;
  for (const InstructionSet& set : kInstructionSets) {
    if (strcmp(name, set.name) == 0 && set.is_supported()) {
      active = set.kernels;
      Py_RETURN_NONE;
    }
  }
  return PyErr_Format(PyExc_ValueError, "this CPU has no instruction set '%s'", name);
}

PyObject* use_team_launcher(PyObject*, PyObject* address) {
  void* launcher = PyLong_AsVoidPtr(address);
  if (PyErr_Occurred()) return nullptr;
  set_team_launcher(reinterpret_cast<TeamLauncher>(launcher));
  Py_RETURN_NONE;
}

PyMethodDef fast(const char* name, PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t)) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)),
          METH_FASTCALL, nullptr};
}

PyMethodDef methods[] = {
    fast("linear", released<Run<Product, &Kernels::linear>>),
    fast("sparsify", released<Run<Sparsify, &Kernels::sparsify>>),
    fast("kept_gradient", released<Run<KeptGradient, &Kernels::kept_gradient>>),
    fast("anneal", released<Run<Annealing, &Kernels::anneal>>),
    fast("convolve", released<Convolve>),
    fast("pack", released<Pack>),
    fast("count_general", released<Convert<count_general>>),
    fast("unpack", released<Convert<unpack>>),
    fast("apply_mask", released<ApplyMask>),
    fast("best_mask", released<BestMask>),
    fast("best_row_mask", released<BestRowMask>),
    fast("mark_nonzero", released<MarkNonzero>),
    fast("gather_marked", released<MoveMarked<gather_marked>>),
    fast("scatter_marked", released<MoveMarked<scatter_marked>>),
    fast("fingerprint", fingerprint),
    {"instruction_sets", instruction_sets, METH_NOARGS, nullptr},
    {"use_instruction_set", use_instruction_set, METH_VARARGS, nullptr},
    {"use_team_launcher", use_team_launcher, METH_O, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "asp._C", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace asp

extern "C" __attribute__((visibility("default"))) PyObject* PyInit__C() {
  return PyModule_Create(&asp::definition);
}
