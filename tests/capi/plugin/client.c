/* A program on the real libonnxruntime that uses refrt's plugin: client LIBRARY MODEL. It leaves its session open. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "onnxruntime_c_api.h"

const OrtApiBase* OrtGetApiBase(void);
static const OrtApi* api;
static OrtSession* session;

static void check(OrtStatus* status) {
  if (!status) return;
  fprintf(stderr, "%s\n", api->GetErrorMessage(status));
  exit(1);
}

static void* run(void* unused) {
  float x[] = {1, -2, 3}, *y;
  const char *input = "x", *output = "y";
  OrtMemoryInfo* memory;
  OrtValue *feed, *result = NULL;
  check(api->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &memory));
  check(api->CreateTensorWithDataAsOrtValue(memory, x, sizeof x, (int64_t[]){3}, 1, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT,
                                            &feed));
  check(api->Run(session, NULL, &input, (const OrtValue* const*)&feed, 1, &output, 1, &result));
  check(api->GetTensorMutableData(result, (void**)&y));
  printf("%g %g %g\n", y[0], y[1], y[2]);
  return NULL;
}

int main(int count, char** arguments) {
  OrtEnv* env;
  OrtSessionOptions* options;
  const OrtEpDevice* const* devices;
  size_t device_count;
  api = OrtGetApiBase()->GetApi(24);
  check(api->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "client", &env));
  check(api->RegisterExecutionProviderLibrary(env, "refrt", arguments[1]));
  check(api->CreateSessionOptions(&options));
  check(api->AddSessionConfigEntry(options, "session.disable_cpu_ep_fallback", "1"));
  check(api->GetEpDevices(env, &devices, &device_count));
  for (size_t i = 0; i < device_count; i++) {
    if (strcmp(api->EpDevice_EpName(devices[i]), "RefrtExecutionProvider")) continue;
    check(api->SessionOptionsAppendExecutionProvider_V2(options, env, &devices[i], 1, NULL, NULL, 0));
  }
  check(api->CreateSession(env, arguments[2], options, &session));
  pthread_t threads[2];
  for (int i = 0; i < 2; i++) pthread_create(&threads[i], NULL, run, NULL);
  for (int i = 0; i < 2; i++) pthread_join(threads[i], NULL);
  return 0;
}
