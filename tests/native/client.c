/* An application: `client MODEL [LIBRARY]`. It is linked against onnxruntime, or else loads the library that it is
 * given. It runs the model in a thread and in a forked child, and releases its session only at exit. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "onnxruntime_c_api.h"

const OrtApiBase* OrtGetApiBase(void);
static const OrtApi* api;
static OrtSession* session;

static void check(OrtStatus* status) {
  if (!status) return;
  fprintf(stderr, "%s\n", api->GetErrorMessage(status));
  exit(3);
}

static void release(void) { api->ReleaseSession(session); }

static void* run(void* result) {
  float data[] = {-2, -1, 0, 1, 2, 3}, *y;
  const char *input = "x", *output = "y";
  OrtMemoryInfo* cpu;
  OrtValue *x, *value = NULL;
  check(api->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &cpu));
  check(api->CreateTensorWithDataAsOrtValue(cpu, data, sizeof data, (int64_t[]){2, 3}, 2, 1, &x));
  check(api->Run(session, NULL, &input, (const OrtValue**)&x, 1, &output, 1, &value));
  check(api->GetTensorMutableData(value, (void**)&y));
  *(float*)result = y[4];
  api->ReleaseValue(x);
  api->ReleaseValue(value);
  api->ReleaseMemoryInfo(cpu);
  return NULL;
}

int main(int count, char** arguments) {
#ifdef LINKED
  const OrtApiBase* base = OrtGetApiBase();
#else
  void* library = dlopen(count > 2 ? arguments[2] : getenv("ORT_DYLIB_PATH"), RTLD_NOW);
  const OrtApiBase* base = ((const OrtApiBase* (*)(void))dlsym(library, "OrtGetApiBase"))();
#endif
  atexit(release);
  api = base->GetApi(17);
  OrtEnv* env;
  OrtSessionOptions* options;
  check(api->CreateEnv(ORT_LOGGING_LEVEL_FATAL, "client", &env));
  check(api->CreateSessionOptions(&options));
  check(api->SetIntraOpNumThreads(options, 1));
  check(api->CreateSession(env, arguments[1], options, &session));
  float result;
  pthread_t thread;
  pthread_create(&thread, NULL, run, &result);
  pthread_join(thread, NULL);
  if (!fork()) {
    run(&result);
    _exit(result);
  }
  int status;
  wait(&status);
  if (getenv("LINGER")) sleep(1);
  printf("%.5s %g %d\n", api->GetBuildInfoString(), result, WEXITSTATUS(status));
}
