/* What native code loads in order to reach refrt: as libonnxruntime, or as a plugin within the real one.
 *
 * It finds an interpreter and hands over to Python. Python's functions are looked up by name, so this needs no header
 * of Python's and serves whichever version the process has. `settings.h` describes the environment that built it,
 * whose interpreter is started in a process that has none.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <locale.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "settings.h"

#define EXPORTED __attribute__((visibility("default")))
#define PYTHON(result, name) ((result(*)())dlsym(python, #name))
#define CLIENTS "refrt.compat._native.entry"
#define PLUGIN "refrt_capi.plugin"
/* Under `refrt exec`, this lets a Python whose environment lacks refrt import it. */
#define BORROW_REFRT "[hook.load() for hook in __import__('sys').meta_path if hasattr(hook, 'refrt_exec')]"

enum { SLOTS = 1024, CREATE_STATUS = 0, GET_ERROR_CODE = 1, GET_ERROR_MESSAGE = 2, ORT_FAIL = 1 };
typedef uintptr_t Word;
typedef struct {
  void* const* (*GetApi)(uint32_t version);
  const char* (*GetVersionString)(void);
} OrtApiBase;

static void* python = RTLD_DEFAULT;
static int has_python, owns_python;
static _Thread_local int gil_at_fork;
static struct {
  int code;
  char message[1024];
} failure = {ORT_FAIL, "refrt no longer answers, because the process is ending."};

static void fail(const char* what, const char* why) {
  snprintf(failure.message, sizeof failure.message, "refrt cannot %s: %s", what, why);
  fprintf(stderr, "%s\n", failure.message);
}

/* ---- The interpreter ---- */

static void run(const char* source) {
  int gil = PYTHON(int, PyGILState_Ensure)();
  PYTHON(int, PyRun_SimpleStringFlags)(source, NULL);
  PYTHON(void, PyGILState_Release)(gil);
}

static void before_fork(void) {
  gil_at_fork = PYTHON(int, PyGILState_Ensure)();
  PYTHON(void, PyOS_BeforeFork)();
}

static void in_parent(void) {
  PYTHON(void, PyOS_AfterFork_Parent)();
  PYTHON(void, PyGILState_Release)(gil_at_fork);
}

static void in_child(void) {
  PYTHON(void, PyOS_AfterFork_Child)();
  PYTHON(void, PyGILState_Release)(gil_at_fork);
}

/* The interpreter is never finalized: the program's other threads and its static destructors may still call. */
static void at_exit(void) { run("import atexit; atexit._run_exitfuncs()"); }

static int is_running(void) { return dlsym(python, "Py_IsInitialized") && PYTHON(int, Py_IsInitialized)(); }

static void find_python(void) {
  if (!is_running() && !(python = dlopen(LIBPYTHON, RTLD_NOW | RTLD_GLOBAL))) {
    char why[768];
    snprintf(why, sizeof why, "%s.\nInstall Python's shared library, or refrt in a Python that has one.", dlerror());
    fail("start Python", why);
    return;
  }
  if (!is_running()) {
    char* locale = strdup(setlocale(LC_CTYPE, NULL));
    *(int*)dlsym(python, "Py_UTF8Mode") = 1; /* Names and paths in the C API are UTF-8, whatever the locale is. */
    PYTHON(void, Py_SetProgramName)(PYTHON(void*, Py_DecodeLocale)(EXECUTABLE, NULL));
    PYTHON(void, Py_InitializeEx)(0);
    PYTHON(void*, PyEval_SaveThread)();
    setlocale(LC_CTYPE, locale);
    free(locale);
    run(PRELUDE);
    pthread_atfork(before_fork, in_parent, in_child);
    atexit(at_exit);
    owns_python = 1;
  }
  has_python = 1;
}

static int can_call(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, find_python);
  return has_python && is_running();
}

/* Calls `module.function(*words)`, which returns a number. Says whether that worked; if not, `failure` says why. */
static int call(const char* module, const char* function, int count, const Word* words, Word* result) {
  if (!can_call()) return 0;
  int gil = PYTHON(int, PyGILState_Ensure)();
  run(BORROW_REFRT);
  void* arguments = PYTHON(void*, PyTuple_New)((long)count);
  for (long i = 0; i < count; i++) {
    PYTHON(int, PyTuple_SetItem)(arguments, i, PYTHON(void*, PyLong_FromSize_t)(words[i]));
  }
  void* imported = PYTHON(void*, PyImport_ImportModule)(module);
  void* callable = imported ? PYTHON(void*, PyObject_GetAttrString)(imported, function) : NULL;
  void* answer = callable ? PYTHON(void*, PyObject_CallObject)(callable, arguments) : NULL;
  if (answer) *result = PYTHON(Word, PyLong_AsSize_t)(answer);
  int worked = !PYTHON(void*, PyErr_Occurred)();
  void *kind = NULL, *error = NULL, *traceback = NULL, *text = NULL;
  if (!worked) { /* PyErr_Print would end the process on SystemExit. */
    PYTHON(void, PyErr_Fetch)(&kind, &error, &traceback);
    PYTHON(void, PyErr_NormalizeException)(&kind, &error, &traceback);
    text = PYTHON(void*, PyObject_Repr)(error);
    const char* why = text ? PYTHON(const char*, PyUnicode_AsUTF8AndSize)(text, NULL) : NULL;
    PYTHON(void, PyErr_Clear)();
    fail("answer native code", why ? why : "Python failed");
  }
  void* references[] = {arguments, imported, callable, answer, kind, error, traceback, text};
  for (size_t i = 0; i < sizeof references / sizeof *references; i++) PYTHON(void, Py_DecRef)(references[i]);
  PYTHON(void, PyGILState_Release)(gil);
  return worked;
}

/* ---- As libonnxruntime ---- */

/* Clients keep the table's address and do not expect NULL. So it lives here, and fails with a status without Python. */
static void* api[SLOTS];

static void* refuse(void) { return &failure; }
static void* succeed(void) { return NULL; }
static int error_code(const int* status) { return status ? *status : 0; }
static const char* error_message(const int* status) { return (const char*)(status + 1); }

__attribute__((constructor)) static void refuse_all(void) {
  for (int i = 0; i < SLOTS; i++) api[i] = refuse;
  api[GET_ERROR_CODE] = error_code;
  api[GET_ERROR_MESSAGE] = error_message;
}

static void* const* get_api(uint32_t version) {
  Word is_served = 1;
  Word retire = can_call() && !owns_python ? (Word)refuse_all : 0;
  call(CLIENTS, "serve", 4, (Word[]){version, (Word)api, retire, (Word)succeed}, &is_served);
  return is_served ? api : NULL;
}

static const char* get_version_string(void) {
  Word text = (Word)"0.0.0";
  call(CLIENTS, "version_string", 0, NULL, &text);
  return (const char*)text;
}

EXPORTED const OrtApiBase* OrtGetApiBase(void) {
  static const OrtApiBase base = {get_api, get_version_string};
  return &base;
}

/* onnxruntime exports these beside its table, and language bindings are linked against them. */
#define APPENDS(provider)                                                                            \
  EXPORTED void* OrtSessionOptionsAppendExecutionProvider_##provider(void* options, int argument) {  \
    Word status = (Word)&failure, words[] = {(Word)options, (Word)#provider, (uint32_t)argument};    \
    call(CLIENTS, "append_provider", 3, words, &status);                                             \
    return (void*)status;                                                                            \
  }
APPENDS(CPU)
APPENDS(CUDA)
APPENDS(Dnnl)
APPENDS(Tensorrt)

/* ---- As a plugin. Each function of PLUGIN gets the arguments as numbers, and returns a status's address or 0. ---- */

EXPORTED void* CreateEpFactories(const char* name, const OrtApiBase* host, const void* logger, void** factories,
                                 size_t room, size_t* count) {
  Word status, words[] = {(Word)name, (Word)host, (Word)logger, (Word)factories, room, (Word)count};
  if (call(PLUGIN, "create_factories", 6, words, &status)) return (void*)status;
  return ((void* (*)(int, const char*))host->GetApi(1)[CREATE_STATUS])(ORT_FAIL, failure.message);
}

/* A host may come after Python has ended. There is then nothing left to release. */
EXPORTED void* ReleaseEpFactory(void* factory) {
  Word status = 0;
  call(PLUGIN, "release_factory", 1, (Word[]){(Word)factory}, &status);
  return (void*)status;
}
