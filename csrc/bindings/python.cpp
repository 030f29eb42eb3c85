// The Python module asp._C. It registers the torch ops, and exposes the functions of asp's C API
// (core/asp.h) that are not ops. Those functions take addresses and sizes as Python integers and do
// not check them, so only asp's own Python code should call them.
#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include <exception>
#include <utility>

#include "bindings/torch_ops.h"
#include "core/asp.h"

#ifdef __ELF__
// Weak symbols let a program without Python link this same library, to run an exported model: one
// that `asp.export` has compiled to native code with AOTInductor.
#pragma weak PyArg_ParseTuple
#pragma weak PyBool_FromLong
#pragma weak PyErr_Format
#pragma weak PyErr_NoMemory
#pragma weak PyErr_Occurred
#pragma weak PyEval_RestoreThread
#pragma weak PyEval_SaveThread
#pragma weak PyExc_ImportError
#pragma weak PyExc_TypeError
#pragma weak PyGILState_Ensure
#pragma weak PyGILState_Release
#pragma weak PyList_Append
#pragma weak PyList_New
#pragma weak PyLong_AsLongLong
#pragma weak PyLong_FromLongLong
#pragma weak PyModule_Create2
#pragma weak PyUnicode_FromString
#pragma weak Py_DecRef
#endif

namespace {

// Calls the function with each of `words` cast to its parameter's type, an integer or a pointer.
template <class... Parameters, size_t... Index>
AspStatus call_with(AspStatus (*function)(Parameters...), const int64_t* words,
                    std::index_sequence<Index...>) {
  return function((Parameters)words[Index]...);
}

// Converts each Python integer to its parameter's type, and calls the function with the GIL
// released. Returns True if the function succeeded (ASP_DONE), raises MemoryError if memory ran
// out, and returns False for any other failure.
template <class... Parameters>
PyObject* call_without_gil(AspStatus (*function)(Parameters...), PyObject* const* arguments,
                           Py_ssize_t count) {
  int64_t words[sizeof...(Parameters)];
  if (count != sizeof...(Parameters)) {
    return PyErr_Format(PyExc_TypeError, "expected %zu integers, got %zd: rebuild asp's extension",
                        sizeof...(Parameters), count);
  }
  for (Py_ssize_t i = 0; i < count; i++) {
    words[i] = PyLong_AsLongLong(arguments[i]);
    if (words[i] == -1 && PyErr_Occurred()) return nullptr;
  }
  PyThreadState* state = PyEval_SaveThread();
  const AspStatus status = call_with(function, words, std::index_sequence_for<Parameters...>());
  PyEval_RestoreThread(state);
  return status == ASP_OUT_OF_MEMORY ? PyErr_NoMemory() : PyBool_FromLong(status == ASP_DONE);
}

// Wraps a function of the C API as a Python function.
template <auto function>
PyMethodDef method(const char* name) {
  const auto call = +[](PyObject*, PyObject* const* arguments, Py_ssize_t count) {
    return call_without_gil(function, arguments, count);
  };
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call)), METH_FASTCALL,
          nullptr};
}

// Returns the names of the instruction sets that the kernels can use on this CPU, fastest first.
PyObject* instruction_sets(PyObject*, PyObject*) {
  PyObject* names = PyList_New(0);
  for (int64_t index = 0; names && asp_instruction_set(index); index++) {
    PyObject* name = PyUnicode_FromString(asp_instruction_set(index));
    if (!name || PyList_Append(names, name) != 0) Py_DecRef(std::exchange(names, nullptr));
    Py_DecRef(name);
  }
  return names;
}

// Returns the version of the ops' interface. An exported model records this version and runs only
// with the same one.
PyObject* kernel_interface(PyObject*, PyObject*) {
  return PyLong_FromLongLong(asp::kKernelInterface);
}

// Returns the message of this thread's last failure in an exported model, and clears it.
PyObject* take_failure(PyObject*, PyObject*) {
  return PyUnicode_FromString(std::exchange(asp::last_failure(), "").c_str());
}

// Says whether the exported model that this thread calls next may release the GIL.
thread_local bool may_release_gil = false;

PyObject* allow_releasing_gil(PyObject*, PyObject* flag) {
  return PyBool_FromLong(may_release_gil = PyLong_AsLongLong(flag) == 1);
}

// Defines `torch.ops.asp.*`. The arguments are a dlopen handle of libtorch, and the values of two
// members of torch.Tag: pt2_compliant_tag and the tag for `out` variants. A negative value means
// that this torch lacks the tag. Returns whether the kernels found torch's OpenMP runtime, without
// which they run on one thread.
PyObject* register_ops(PyObject*, PyObject* arguments) {
  unsigned long long libtorch;
  asp::Tags tags;
  if (!PyArg_ParseTuple(arguments, "Kii", &libtorch, &tags.compliant, &tags.out)) return nullptr;
  try {
    return PyBool_FromLong(asp::register_ops(reinterpret_cast<void*>(libtorch), tags));
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_ImportError, "%s", error.what());
  }
}

PyMethodDef methods[] = {
    method<asp_use_instruction_set>("use_instruction_set"),
    method<asp_apply_mask>("apply_mask"),
    method<asp_best_mask>("best_mask"),
    method<asp_best_row_mask>("best_row_mask"),
    method<asp_anneal>("anneal"),
    method<asp_mark_nonzero>("mark_nonzero"),
    method<asp_gather_marked>("gather_marked"),
    method<asp_scatter_marked>("scatter_marked"),
    {"instruction_sets", instruction_sets, METH_NOARGS, nullptr},
    {"kernel_interface", kernel_interface, METH_NOARGS, nullptr},
    {"take_failure", take_failure, METH_NOARGS, nullptr},
    {"allow_releasing_gil", allow_releasing_gil, METH_O, nullptr},
    {"register_ops", register_ops, METH_VARARGS, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "asp._C", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace

// torch holds the GIL while it runs an exported model. So the model calls these two functions at
// its start and its end. They do nothing unless asp's Python code has made the call.
extern "C" __attribute__((visibility("default"))) void* asp_release_gil() {
  if (!std::exchange(may_release_gil, false)) return nullptr;
  // Releasing the GIL twice would abort the process, so ask whether this thread still holds it.
  const PyGILState_STATE state = PyGILState_Ensure();
  PyGILState_Release(state);
  return state == PyGILState_LOCKED ? PyEval_SaveThread() : nullptr;
}

extern "C" __attribute__((visibility("default"))) void asp_acquire_gil(void* state) {
  PyEval_RestoreThread(static_cast<PyThreadState*>(state));
}

extern "C" __attribute__((visibility("default"))) PyObject* PyInit__C() {
  return PyModule_Create(&definition);
}
