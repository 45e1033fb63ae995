/* Logs the calls that a plugin receives, with what the host shows it in them, to the file that the variable
 * SAMPLE_EP_CALLS names. It puts wrappers into the plugin's structs, so any plugin can use it: call log_calls once, with
 * the finished factory. The log has no addresses or times, so those of two hosts can be compared line by line.
 */
#include <ctype.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "onnxruntime_c_api.h"

#define MOST 64 /* Of nodes, operands, attributes or axes. A longer list is logged as empty. */
#define READ(call) ort->ReleaseStatus(call)
#define WRAP(object, type, name) ((object)->name = (object)->name ? type##_##name : NULL)
#define ORIGINAL(type) ((type*)original(self))

static const OrtApi* ort;
static const OrtEpApi* host_ep_api;
static const char* path;

static void note(const char* format, ...) {
  FILE* file = fopen(path, "a");
  if (!file) return;
  va_list arguments;
  va_start(arguments, format);
  vfprintf(file, format, arguments);
  va_end(arguments);
  fclose(file);
}

/* For each wrapped struct, a copy of it as the plugin made it. */
typedef struct Kept {
  struct Kept* next;
  const void* object;
  max_align_t copy[];
} Kept;

static Kept* kept;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static void* keep(const void* object, size_t size) {
  Kept* entry = malloc(sizeof(Kept) + size);
  pthread_mutex_lock(&mutex);
  entry->next = kept, entry->object = object, kept = entry;
  pthread_mutex_unlock(&mutex);
  return memcpy(entry->copy, object, size);
}

static void* original(const void* object) {
  pthread_mutex_lock(&mutex);
  Kept* entry = kept;
  while (entry->object != object) entry = entry->next;
  pthread_mutex_unlock(&mutex);
  return entry->copy;
}

static void note_shape(ONNXTensorElementDataType type, const int64_t* sizes, size_t rank) {
  note("%d[", type);
  for (size_t axis = 0; axis < rank; axis++) note("%s%lld", axis ? "," : "", (long long)sizes[axis]);
  note("]");
}

static void note_tensor(const OrtValue* value) {
  ONNXTensorElementDataType type = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  const int64_t* sizes;
  const OrtMemoryInfo* memory;
  const char* name = "";
  const void* data = NULL;
  size_t rank = 0;
  int filled = 0;
  if (value) READ(ort->HasValue(value, &filled));
  note(filled ? " " : value ? " nothing" : " NULL");
  if (!filled) return;
  READ(ort->GetTensorElementTypeAndShapeDataReference(value, &type, &sizes, &rank));
  READ(ort->GetTensorMemoryInfo(value, &memory));
  READ(ort->MemoryInfoGetName(memory, &name));
  READ(ort->GetTensorData(value, &data));
  note_shape(type, sizes, rank);
  note("@%s%s", name, data ? "" : "(NULL)");
}

static void note_operands(const OrtNode* node, bool outputs) {
  const OrtValueInfo* values[MOST] = {0};
  size_t count = 0;
  READ((outputs ? ort->Node_GetNumOutputs : ort->Node_GetNumInputs)(node, &count));
  READ((outputs ? ort->Node_GetOutputs : ort->Node_GetInputs)(node, values, count > MOST ? 0 : count));
  for (size_t i = 0; i < count && i < MOST; i++) {
    const OrtTypeInfo* info = NULL;
    const OrtTensorTypeAndShapeInfo* tensor = NULL;
    ONNXTensorElementDataType type;
    int64_t sizes[MOST];
    size_t rank;
    bool constant = false;
    if (values[i]) READ(ort->GetValueInfoTypeInfo(values[i], &info));
    if (info) READ(ort->CastTypeInfoToTensorInfo(info, &tensor));
    note(tensor ? " " : " -");
    if (!tensor) continue;
    READ(ort->GetTensorElementType(tensor, &type));
    READ(ort->GetDimensionsCount(tensor, &rank));
    READ(ort->GetDimensions(tensor, sizes, rank > MOST ? 0 : rank));
    READ(ort->ValueInfo_IsConstantInitializer(values[i], &constant));
    note_shape(type, sizes, rank > MOST ? 0 : rank);
    if (constant) note("const");
  }
}

static int by_text(const void* a, const void* b) { return strcmp(*(const char* const*)a, *(const char* const*)b); }

static void note_attributes(const OrtNode* node) {
  const OrtOpAttr* attributes[MOST];
  const char* names[MOST];
  size_t count = 0;
  READ(ort->Node_GetNumAttributes(node, &count));
  if (count > MOST) return;
  READ(ort->Node_GetAttributes(node, attributes, count));
  for (size_t i = 0; i < count; i++) READ(ort->OpAttr_GetName(attributes[i], &names[i]));
  qsort(names, count, sizeof *names, by_text);
  for (size_t i = 0; i < count; i++) note(" %s", names[i]);
}

static void note_node(const OrtNode* node) {
  const char *domain, *type, *provider;
  int version;
  READ(ort->Node_GetDomain(node, &domain));
  READ(ort->Node_GetOperatorType(node, &type));
  READ(ort->Node_GetSinceVersion(node, &version));
  READ(ort->Node_GetEpName(node, &provider));
  note("  %s::%s-%d on '%s':", domain, type, version, provider);
  note_operands(node, false);
  note(" ->");
  note_operands(node, true);
  note_attributes(node);
  note("\n");
}

static void note_graph(const OrtGraph* graph) {
  const OrtNode* nodes[MOST];
  size_t count = 0;
  READ(ort->Graph_GetNumNodes(graph, &count));
  if (count > MOST) return;
  READ(ort->Graph_GetNodes(graph, nodes, count));
  for (size_t i = 0; i < count; i++) note_node(nodes[i]);
}

static void note_inputs(const char* call, OrtKernelContext* context) {
  size_t inputs = 0, outputs = 0;
  READ(ort->KernelContext_GetInputCount(context, &inputs));
  READ(ort->KernelContext_GetOutputCount(context, &outputs));
  note("%s", call);
  for (size_t i = 0; i < inputs; i++) {
    const OrtValue* value = NULL;
    READ(ort->KernelContext_GetInput(context, i, &value));
    note_tensor(value);
  }
  note(" -> %zu\n", outputs);
}

static void note_run(const char* call, const OrtRunOptions* options) {
  const char *tag = "", *entry = ort->GetRunConfigEntry(options, "sample.note");
  READ(ort->RunOptionsGetRunTag(options, &tag));
  note("%s tag='%s' note='%s'", call, tag, entry ? entry : "");
}

/* A wrapper that logs nothing but the name. */
#define PLAIN(result, type, name, parameters, ...) \
  static result type##_##name parameters {         \
    note(#type "." #name "\n");                    \
    return ORIGINAL(type)->name(__VA_ARGS__);      \
  }

static OrtStatus* OrtKernelImpl_Compute(OrtKernelImpl* self, OrtKernelContext* context) {
  note_inputs("OrtKernelImpl.Compute", context);
  return ORIGINAL(OrtKernelImpl)->Compute(self, context);
}

static OrtStatus* OrtKernelImpl_PrePackWeight(OrtKernelImpl* self, const OrtValue* weight, int position,
                                              OrtAllocator* allocator, OrtSharedPrePackedWeightCache* cache,
                                              bool* packed) {
  note("OrtKernelImpl.PrePackWeight %d", position);
  note_tensor(weight);
  note(cache ? " with a cache\n" : "\n");
  return ORIGINAL(OrtKernelImpl)->PrePackWeight(self, weight, position, allocator, cache, packed);
}

PLAIN(OrtStatus*, OrtKernelImpl, SetSharedPrePackedWeight,
      (OrtKernelImpl * self, const void* const* data, const size_t* sizes, size_t count, int position), self, data,
      sizes, count, position)
PLAIN(void, OrtKernelImpl, Release, (OrtKernelImpl * self), self)

typedef struct {
  OrtKernelCreateFunc create;
  void* state;
} Creator;

static OrtStatus* create_kernel(void* state, const OrtKernelInfo* info, OrtKernelImpl** out) {
  char type[MOST] = "";
  READ(ort->KernelInfo_GetOperatorType(info, type, &(size_t){sizeof type}));
  note("OrtKernelCreateFunc %s\n", type);
  OrtStatus* status = ((Creator*)state)->create(((Creator*)state)->state, info, out);
  if (status || !*out) return status;
  keep(*out, sizeof **out);
  WRAP(*out, OrtKernelImpl, Compute), WRAP(*out, OrtKernelImpl, Release);
  WRAP(*out, OrtKernelImpl, PrePackWeight), WRAP(*out, OrtKernelImpl, SetSharedPrePackedWeight);
  return NULL;
}

static OrtStatus* add_kernel(OrtKernelRegistry* registry, const OrtKernelDef* kernel, OrtKernelCreateFunc create,
                             void* state) {
  Creator* creator = keep(&(Creator){create, state}, sizeof(Creator));
  return host_ep_api->KernelRegistry_AddKernel(registry, kernel, create_kernel, creator);
}

static OrtStatus* OrtNodeComputeInfo_Compute(OrtNodeComputeInfo* self, void* state, OrtKernelContext* context) {
  note_inputs("OrtNodeComputeInfo.Compute", context);
  return ORIGINAL(OrtNodeComputeInfo)->Compute(self, state, context);
}

PLAIN(OrtStatus*, OrtNodeComputeInfo, CreateState,
      (OrtNodeComputeInfo * self, OrtNodeComputeContext* context, void** state), self, context, state)
PLAIN(void, OrtNodeComputeInfo, ReleaseState, (OrtNodeComputeInfo * self, void* state), self, state)

static OrtStatus* OrtEp_GetCapability(OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* support) {
  note("OrtEp.GetCapability\n");
  note_graph(graph);
  return ORIGINAL(OrtEp)->GetCapability(self, graph, support);
}

static OrtStatus* OrtEp_Compile(OrtEp* self, const OrtGraph** graphs, const OrtNode** fused, size_t count,
                                OrtNodeComputeInfo** infos, OrtNode** contexts) {
  note("OrtEp.Compile\n");
  for (size_t i = 0; i < count; i++) {
    const char* name;
    READ(ort->Node_GetName(fused[i], &name));
    note(" ");
    for (; *name; name++) { /* A number in it is the host's to choose. */
      if (!isdigit(name[0]) || !isdigit(name[1])) note("%c", isdigit(*name) ? '#' : *name);
    }
    note_operands(fused[i], false);
    note("\n");
    note_graph(graphs[i]);
  }
  OrtStatus* status = ORIGINAL(OrtEp)->Compile(self, graphs, fused, count, infos, contexts);
  for (size_t i = 0; i < count && !status && infos[i]; i++) {
    keep(infos[i], sizeof **infos);
    WRAP(infos[i], OrtNodeComputeInfo, CreateState), WRAP(infos[i], OrtNodeComputeInfo, ReleaseState);
    WRAP(infos[i], OrtNodeComputeInfo, Compute);
  }
  return status;
}

static OrtStatus* OrtEp_ShouldConvertDataLayoutForOp(OrtEp* self, const char* domain, const char* type,
                                                     OrtEpDataLayout layout, int* answer) {
  note("OrtEp.ShouldConvertDataLayoutForOp %s::%s %d\n", domain, type, layout);
  return ORIGINAL(OrtEp)->ShouldConvertDataLayoutForOp(self, domain, type, layout, answer);
}

static OrtStatus* OrtEp_SetDynamicOptions(OrtEp* self, const char* const* keys, const char* const* values, size_t n) {
  for (size_t i = 0; i < n; i++) note("OrtEp.SetDynamicOptions %s=%s\n", keys[i], values[i]);
  return ORIGINAL(OrtEp)->SetDynamicOptions(self, keys, values, n);
}

static OrtStatus* OrtEp_OnRunStart(OrtEp* self, const OrtRunOptions* options) {
  note_run("OrtEp.OnRunStart", options);
  note("\n");
  return ORIGINAL(OrtEp)->OnRunStart(self, options);
}

static OrtStatus* OrtEp_OnRunEnd(OrtEp* self, const OrtRunOptions* options, bool sync) {
  note_run("OrtEp.OnRunEnd", options);
  note(" sync=%d\n", sync);
  return ORIGINAL(OrtEp)->OnRunEnd(self, options, sync);
}

PLAIN(void, OrtEp, ReleaseNodeComputeInfos, (OrtEp * self, OrtNodeComputeInfo** infos, size_t count), self, infos, count)
PLAIN(OrtStatus*, OrtEp, GetKernelRegistry, (OrtEp * self, const OrtKernelRegistry** out), self, out)
PLAIN(OrtStatus*, OrtEp, OnSessionInitializationEnd, (OrtEp * self), self)
PLAIN(OrtStatus*, OrtEp, CreateSyncStreamForDevice,
      (OrtEp * self, const OrtMemoryDevice* device, OrtSyncStreamImpl** out), self, device, out)

static OrtStatus* OrtDataTransferImpl_CopyTensors(OrtDataTransferImpl* self, const OrtValue** sources,
                                                  OrtValue** targets, OrtSyncStream** streams, size_t count) {
  for (size_t i = 0; i < count; i++) {
    note("OrtDataTransferImpl.CopyTensors");
    note_tensor(sources[i]), note_tensor(targets[i]);
    note(streams && streams[i] ? " on a stream\n" : "\n");
  }
  return ORIGINAL(OrtDataTransferImpl)->CopyTensors(self, sources, targets, streams, count);
}

PLAIN(void, OrtDataTransferImpl, Release, (OrtDataTransferImpl * self), self)

static OrtStatus* OrtEpFactory_CreateDataTransfer(OrtEpFactory* self, OrtDataTransferImpl** out) {
  note("OrtEpFactory.CreateDataTransfer\n");
  OrtStatus* status = ORIGINAL(OrtEpFactory)->CreateDataTransfer(self, out);
  if (status || !*out) return status;
  keep(*out, sizeof **out);
  WRAP(*out, OrtDataTransferImpl, CopyTensors), WRAP(*out, OrtDataTransferImpl, Release);
  return NULL;
}

static void note_config(const OrtSessionOptions* options) {
  OrtKeyValuePairs* pairs;
  const char *const *keys, *const *values, *sorted[MOST];
  size_t count;
  READ(ort->GetSessionOptionsConfigEntries(options, &pairs));
  ort->GetKeyValuePairs(pairs, &keys, &values, &count);
  if (count > MOST) count = 0;
  for (size_t i = 0; i < count; i++) sorted[i] = keys[i];
  qsort(sorted, count, sizeof *sorted, by_text);
  for (size_t i = 0; i < count; i++) note("  %s=%s\n", sorted[i], ort->GetKeyValue(pairs, sorted[i]));
  ort->ReleaseKeyValuePairs(pairs);
}

static OrtStatus* OrtEpFactory_CreateEp(OrtEpFactory* self, const OrtHardwareDevice* const* devices,
                                        const OrtKeyValuePairs* const* metadata, size_t count,
                                        const OrtSessionOptions* options, const OrtLogger* logger, OrtEp** out) {
  note("OrtEpFactory.CreateEp on %zu\n", count);
  note_config(options);
  OrtStatus* status = ORIGINAL(OrtEpFactory)->CreateEp(self, devices, metadata, count, options, logger, out);
  if (status || !*out) return status;
  keep(*out, sizeof **out);
  WRAP(*out, OrtEp, GetCapability), WRAP(*out, OrtEp, Compile), WRAP(*out, OrtEp, ReleaseNodeComputeInfos);
  WRAP(*out, OrtEp, ShouldConvertDataLayoutForOp), WRAP(*out, OrtEp, SetDynamicOptions);
  WRAP(*out, OrtEp, OnRunStart), WRAP(*out, OrtEp, OnRunEnd), WRAP(*out, OrtEp, CreateSyncStreamForDevice);
  WRAP(*out, OrtEp, GetKernelRegistry), WRAP(*out, OrtEp, OnSessionInitializationEnd);
  return NULL;
}

PLAIN(OrtStatus*, OrtEpFactory, GetSupportedDevices,
      (OrtEpFactory * self, const OrtHardwareDevice* const* hardware, size_t count, OrtEpDevice** devices, size_t room,
       size_t* found),
      self, hardware, count, devices, room, found)
PLAIN(OrtStatus*, OrtEpFactory, CreateAllocator,
      (OrtEpFactory * self, const OrtMemoryInfo* info, const OrtKeyValuePairs* options, OrtAllocator** out), self, info,
      options, out)
PLAIN(void, OrtEpFactory, ReleaseAllocator, (OrtEpFactory * self, OrtAllocator* allocator), self, allocator)
PLAIN(void, OrtEpFactory, ReleaseEp, (OrtEpFactory * self, OrtEp* ep), self, ep)

/* Kernels are reached through no struct, so the plugin's table of the host's functions is replaced too. */
__attribute__((visibility("hidden"))) void log_calls(const OrtApi* api, const OrtEpApi** ep_api, OrtEpFactory* factory) {
  static OrtEpApi table;
  const char* wanted = getenv("SAMPLE_EP_CALLS");
  if (!wanted) return;
  path = keep(wanted, strlen(wanted) + 1);
  ort = api, host_ep_api = api->GetEpApi();
  memcpy(&table, host_ep_api, sizeof table);
  table.KernelRegistry_AddKernel = add_kernel;
  *ep_api = &table;
  keep(factory, sizeof *factory);
  WRAP(factory, OrtEpFactory, GetSupportedDevices), WRAP(factory, OrtEpFactory, CreateDataTransfer);
  WRAP(factory, OrtEpFactory, CreateAllocator), WRAP(factory, OrtEpFactory, ReleaseAllocator);
  WRAP(factory, OrtEpFactory, CreateEp), WRAP(factory, OrtEpFactory, ReleaseEp);
}
