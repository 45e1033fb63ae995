/* A plugin in host memory that reads sequences and optionals. It leaves out every function that may be NULL. */
#include <string.h>

#include "onnxruntime_c_api.h"

#define TRY(call)               \
  do {                          \
    OrtStatus* failed = (call); \
    if (failed) return failed;  \
  } while (0)

static const OrtApi* api;

/* As if it were SequenceAt with the position -1. */
static OrtStatus* copy_last(const OrtValue* sequence, OrtKernelContext* context) {
  OrtAllocator* allocator;
  OrtValue *item, *output;
  ONNXTensorElementDataType type;
  const int64_t* shape;
  size_t count, rank, size;
  void *source, *target;
  TRY(api->GetAllocatorWithDefaultOptions(&allocator));
  TRY(api->GetValueCount(sequence, &count));
  TRY(api->GetValue(sequence, (int)count - 1, allocator, &item));
  TRY(api->GetTensorElementTypeAndShapeDataReference(item, &type, &shape, &rank));
  TRY(api->KernelContext_GetOutput(context, 0, shape, rank, &output));
  TRY(api->GetTensorSizeInBytes(item, &size));
  TRY(api->GetTensorMutableData(item, &source));
  TRY(api->GetTensorMutableData(output, &target));
  memcpy(target, source, size);
  memset(source, 0, size); /* The item is the plugin's own copy. */
  api->ReleaseValue(item);
  return NULL;
}

static OrtStatus* compute(OrtNodeComputeInfo* self, void* state, OrtKernelContext* context) {
  const OrtValue* input;
  OrtValue* output;
  enum ONNXType kind;
  int present;
  bool* answer;
  TRY(api->KernelContext_GetInput(context, 0, &input));
  TRY(api->GetValueType(input, &kind));
  if (kind == ONNX_TYPE_SEQUENCE) return copy_last(input, context);
  TRY(api->HasValue(input, &present));
  TRY(api->KernelContext_GetOutput(context, 0, NULL, 0, &output));
  TRY(api->GetTensorMutableData(output, (void**)&answer));
  *answer = present;
  return NULL;
}

static OrtStatus* no_state(OrtNodeComputeInfo* self, OrtNodeComputeContext* context, void** state) { return NULL; }

static OrtNodeComputeInfo info = {.ort_version_supported = 23, .CreateState = no_state, .Compute = compute};

static OrtStatus* claim_each(OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* support) {
  const OrtNode* nodes[8];
  size_t count;
  TRY(api->Graph_GetNumNodes(graph, &count));
  TRY(api->Graph_GetNodes(graph, nodes, 8));
  for (size_t i = 0; i < count; i++) {
    TRY(api->GetEpApi()->EpGraphSupportInfo_AddNodesToFuse(support, nodes + i, 1, NULL));
  }
  return NULL;
}

static OrtStatus* compile(OrtEp* self, const OrtGraph** graphs, const OrtNode** fused, size_t count,
                          OrtNodeComputeInfo** infos, OrtNode** contexts) {
  for (size_t i = 0; i < count; i++) infos[i] = &info;
  return NULL;
}

static void keep_infos(OrtEp* self, OrtNodeComputeInfo** infos, size_t count) {}
static const char* ep_name(const OrtEp* self) { return "ContainerEp"; }
static OrtEp ep = {23, ep_name, claim_each, compile, keep_infos};

static OrtStatus* get_devices(OrtEpFactory* self, const OrtHardwareDevice* const* hardware, size_t hardware_count,
                              OrtEpDevice** devices, size_t room, size_t* count) {
  *count = 1;
  return api->GetEpApi()->CreateEpDevice(self, hardware[0], NULL, NULL, devices);
}

static OrtStatus* create_ep(OrtEpFactory* self, const OrtHardwareDevice* const* devices,
                            const OrtKeyValuePairs* const* metadata, size_t count, const OrtSessionOptions* options,
                            const OrtLogger* logger, OrtEp** out) {
  *out = &ep;
  return NULL;
}

static void keep_ep(OrtEpFactory* self, OrtEp* released) {}
static const char* factory_name(const OrtEpFactory* self) { return "ContainerEp"; }
static OrtEpFactory factory = {23, factory_name, factory_name, get_devices, create_ep, keep_ep};

OrtStatus* CreateEpFactories(const char* name, const OrtApiBase* base, const OrtLogger* logger,
                             OrtEpFactory** factories, size_t room, size_t* count) {
  api = base->GetApi(23);
  factories[0] = &factory;
  *count = 1;
  return NULL;
}

OrtStatus* ReleaseEpFactory(OrtEpFactory* released) { return NULL; }
