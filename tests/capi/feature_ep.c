/* A plugin with the optional features that the sample lacks: channels last, pre-packing, a profiler, graph capture and
 * dynamic options. Its kernels are Mul, by a tensor of the same shape, and GlobalMaxPool. Device 0 computes in host
 * memory, and device 1 in memory that is declared a GPU's.
 *
 * Options: capture=1 captures graphs, and fickle=1 leaves the nodes that it has had converted.
 */
#include <stdlib.h>
#include <string.h>

#include "onnxruntime_c_api.h"

#define NHWC "com.ms.internal.nhwc"
#define MOST 64
#define TRY(call)               \
  do {                          \
    OrtStatus* failed = (call); \
    if (failed) return failed;  \
  } while (0)

void log_calls(const OrtApi* api, const OrtEpApi** ep_api, OrtEpFactory* factory);

static const OrtApi* api;
static const OrtEpApi* ep_api;
static OrtMemoryInfo* gpu;

typedef struct {
  const float *a, *b;
  float *y, gain;
  size_t count;
} Product;

typedef struct {
  int runs, length;
  bool captured;
  Product work[8];
} Graph;

typedef struct {
  OrtEp base;
  OrtKernelRegistry* registry;
  int capture, fickle;
  float gain;
  Graph graphs[MOST], *open;
} Ep;

typedef struct {
  OrtKernelImpl base;
  Ep* ep;
  bool channels_last;
  OrtAllocator* owner; /* Set if the kernel must free `packed`. */
  float* packed;
} Kernel;

static void multiply(const Product* p) {
  for (size_t i = 0; i < p->count; i++) p->y[i] = p->gain * p->a[i] * p->b[i];
}

static OrtStatus* read_tensor(const OrtValue* value, const float** data, const int64_t** shape, size_t* rank, size_t* count) {
  ONNXTensorElementDataType type;
  if (!value) return api->CreateStatus(ORT_FAIL, "an input is missing");
  TRY(api->GetTensorElementTypeAndShapeDataReference(value, &type, shape, rank));
  *count = 1;
  for (size_t axis = 0; axis < *rank; axis++) *count *= (*shape)[axis];
  return api->GetTensorData(value, (const void**)data);
}

static OrtStatus* new_output(OrtKernelContext* context, const int64_t* shape, size_t rank, float** data) {
  OrtValue* value;
  TRY(api->KernelContext_GetOutput(context, 0, shape, rank, &value));
  return api->GetTensorMutableData(value, (void**)data);
}

/* A packed weight is negated, so that reading the wrong copy shows. While a graph is captured, nothing is computed. */
static OrtStatus* mul(OrtKernelImpl* self, OrtKernelContext* context) {
  Kernel* kernel = (Kernel*)self;
  Product p = {.b = kernel->packed, .gain = kernel->packed ? -kernel->ep->gain : kernel->ep->gain};
  const OrtValue *a, *b;
  const int64_t* shape;
  size_t rank;
  TRY(api->KernelContext_GetInput(context, 0, &a));
  TRY(api->KernelContext_GetInput(context, 1, &b));
  if (!kernel->packed) TRY(read_tensor(b, &p.b, &shape, &rank, &p.count));
  TRY(read_tensor(a, &p.a, &shape, &rank, &p.count));
  TRY(new_output(context, shape, rank, &p.y));
  Graph* graph = kernel->ep->open;
  if (graph) graph->work[graph->length++] = p;
  if (!graph) multiply(&p);
  return NULL;
}

static OrtStatus* pack(OrtKernelImpl* self, const OrtValue* weight, int position, OrtAllocator* allocator,
                       OrtSharedPrePackedWeightCache* cache, bool* is_packed) {
  const float* data;
  const int64_t* shape;
  size_t rank, count;
  if (!(*is_packed = position == 1)) return NULL;
  TRY(read_tensor(weight, &data, &shape, &rank, &count));
  size_t size = count * sizeof(float);
  float* packed = allocator->Alloc(allocator, size);
  for (size_t i = 0; i < count; i++) packed[i] = -data[i];
  if (cache) return ep_api->SharedPrePackedWeightCache_StoreWeightData(cache, (void**)&packed, &size, 1);
  ((Kernel*)self)->packed = packed;
  ((Kernel*)self)->owner = allocator;
  return NULL;
}

static OrtStatus* take_packed(OrtKernelImpl* self, const void* const* data, const size_t* sizes, size_t count, int at) {
  ((Kernel*)self)->packed = (float*)data[0];
  return NULL;
}

static OrtStatus* pool(OrtKernelImpl* self, OrtKernelContext* context) {
  const OrtValue* value;
  const float* x;
  const int64_t* shape;
  size_t rank, count;
  float* y;
  bool last = ((Kernel*)self)->channels_last;
  TRY(api->KernelContext_GetInput(context, 0, &value));
  TRY(read_tensor(value, &x, &shape, &rank, &count));
  int64_t pooled[] = {shape[0], 1, 1, 1, 1}, channels = shape[last ? rank - 1 : 1];
  pooled[last ? rank - 1 : 1] = channels;
  TRY(new_output(context, pooled, rank, &y));
  for (size_t i = 0, area = count ? count / shape[0] / channels : 0; i < count; i++) {
    size_t pixel = last ? i / channels % area : i % area, at = last ? i / channels / area * channels + i % channels : i / area;
    if (!pixel || x[i] > y[at]) y[at] = x[i];
  }
  return NULL;
}

static void release_kernel(OrtKernelImpl* self) {
  Kernel* kernel = (Kernel*)self;
  if (kernel->owner) kernel->owner->Free(kernel->owner, kernel->packed);
  free(kernel);
}

static const struct Entry {
  const char *domain, *type;
  int first;
} entries[] = {{"", "Mul", 7}, {"", "GlobalMaxPool", 1}, {NHWC, "GlobalMaxPool", 1}};

static OrtStatus* create_kernel(void* entry, const OrtKernelInfo* info, OrtKernelImpl** out) {
  Kernel* kernel = calloc(1, sizeof(Kernel));
  kernel->base = (OrtKernelImpl){ORT_API_VERSION, 0, entry == entries ? mul : pool, release_kernel};
  if (entry == entries) kernel->base.PrePackWeight = pack, kernel->base.SetSharedPrePackedWeight = take_packed;
  kernel->channels_last = entry == entries + 2;
  *out = &kernel->base;
  return ep_api->KernelInfo_GetEp(info, (const OrtEp**)&kernel->ep);
}

static OrtStatus* get_registry(OrtEp* self, const OrtKernelRegistry** out) {
  OrtKernelRegistry** registry = &((Ep*)self)->registry;
  const OrtDataType* type;
  TRY(ep_api->CreateKernelRegistry(registry));
  TRY(ep_api->GetTensorDataType(ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &type));
  for (const struct Entry* entry = entries; entry < entries + 3; entry++) {
    OrtKernelDefBuilder* builder;
    OrtKernelDef* definition;
    TRY(ep_api->CreateKernelDefBuilder(&builder));
    TRY(ep_api->KernelDefBuilder_SetOperatorType(builder, entry->type));
    TRY(ep_api->KernelDefBuilder_SetDomain(builder, entry->domain));
    TRY(ep_api->KernelDefBuilder_SetSinceVersion(builder, entry->first, 22));
    TRY(ep_api->KernelDefBuilder_SetExecutionProvider(builder, "FeatureEp"));
    TRY(ep_api->KernelDefBuilder_AddTypeConstraint(builder, "T", &type, 1));
    TRY(ep_api->KernelDefBuilder_Build(builder, &definition));
    TRY(ep_api->KernelRegistry_AddKernel(*registry, definition, create_kernel, (void*)entry));
    ep_api->ReleaseKernelDef(definition);
    ep_api->ReleaseKernelDefBuilder(builder);
  }
  *out = *registry;
  return NULL;
}

static OrtStatus* get_capability(OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* support) {
  const OrtNode* nodes[MOST];
  size_t count;
  TRY(api->Graph_GetNumNodes(graph, &count));
  TRY(api->Graph_GetNodes(graph, nodes, count < MOST ? count : MOST));
  for (size_t i = 0; i < count; i++) {
    const OrtKernelDef* kernel;
    TRY(ep_api->EpGraphSupportInfo_LookUpKernel(support, nodes[i], &kernel));
    if (!kernel || (((Ep*)self)->fickle && !strcmp(ep_api->KernelDef_GetDomain(kernel), NHWC))) continue;
    TRY(ep_api->EpGraphSupportInfo_AddSingleNode(support, nodes[i]));
  }
  return NULL;
}

static OrtStatus* get_layout(OrtEp* self, OrtEpDataLayout* layout) {
  *layout = OrtEpDataLayout_NHWC;
  return NULL;
}

static OrtStatus* should_convert(OrtEp* self, const char* domain, const char* type, OrtEpDataLayout layout, int* answer) {
  *answer = getenv("FEATURE_EP_KEEPS_LAYOUT") ? 0 : -1;
  return NULL;
}

static OrtStatus* set_options(OrtEp* self, const char* const* keys, const char* const* values, size_t count) {
  if (count != 1 || strcmp(keys[0], "gain")) return api->CreateStatus(ORT_NOT_FOUND, "only the gain can change");
  ((Ep*)self)->gain = atof(values[0]);
  return NULL;
}

static bool is_capturing(const OrtEp* self) { return ((const Ep*)self)->capture; }
static bool is_captured(const OrtEp* self, int id) { return id >= 0 && ((const Ep*)self)->graphs[id].captured; }

static OrtStatus* replay(OrtEp* self, int id) {
  const Graph* graph = &((Ep*)self)->graphs[id];
  for (int i = 0; i < graph->length; i++) multiply(&graph->work[i]);
  return NULL;
}

/* The first run of a graph warms up, and the second is captured. */
static OrtStatus* on_run_start(OrtEp* self, const OrtRunOptions* options) {
  Ep* ep = (Ep*)self;
  const char* text = api->GetRunConfigEntry(options, "gpu_graph_id");
  int id = text ? atoi(text) : 0;
  if (ep->capture && id >= 0 && ep->graphs[id].runs++ == 1) ep->open = &ep->graphs[id];
  return NULL;
}

static OrtStatus* on_run_end(OrtEp* self, const OrtRunOptions* options, bool sync) {
  Ep* ep = (Ep*)self;
  Graph* graph = ep->open;
  ep->open = NULL;
  if (graph) graph->captured = true;
  return graph ? replay(self, graph - ep->graphs) : NULL;
}

/* For each of the host's events about a node, it reports one of its own. */
typedef struct {
  OrtEpProfilerImpl base;
  size_t count;
  OrtProfilingEvent* events[MOST];
} Profiler;

static OrtStatus* start_profiling(OrtEpProfilerImpl* self, int64_t offset) { return NULL; }

static OrtStatus* stop_event(OrtEpProfilerImpl* self, uint64_t id, const OrtProfilingEvent* event) {
  Profiler* profiler = (Profiler*)self;
  const char *key = "parent", *name, *type;
  int64_t start, duration;
  TRY(ep_api->ProfilingEvent_GetName(event, &name));
  TRY(ep_api->ProfilingEvent_GetArgValue(event, "op_name", &type));
  TRY(ep_api->ProfilingEvent_GetTimestampUs(event, &start));
  TRY(ep_api->ProfilingEvent_GetDurationUs(event, &duration));
  if (!type || profiler->count == MOST) return NULL;
  return ep_api->CreateProfilingEvent(OrtProfilingEventCategory_KERNEL, -1, 7, type, start, duration, &key, &name, 1,
                                      &profiler->events[profiler->count++]);
}

static OrtStatus* end_profiling(OrtEpProfilerImpl* self, OrtProfilingEventsContainer* container) {
  Profiler* profiler = (Profiler*)self;
  return ep_api->ProfilingEventsContainer_AddEvents(container, (const OrtProfilingEvent**)profiler->events, profiler->count);
}

static void release_profiler(OrtEpProfilerImpl* self) {
  for (size_t i = 0; i < ((Profiler*)self)->count; i++) ep_api->ReleaseProfilingEvent(((Profiler*)self)->events[i]);
  free(self);
}

static OrtStatus* create_profiler(OrtEp* self, OrtEpProfilerImpl** out) {
  *out = calloc(1, sizeof(Profiler));
  **out = (OrtEpProfilerImpl){ORT_API_VERSION, release_profiler, start_profiling, NULL, stop_event, end_profiling};
  return NULL;
}

static const char* ep_name(const OrtEp* self) { return "FeatureEp"; }
static OrtStatus* end_initialization(OrtEp* self) { return NULL; }

static OrtStatus* create_ep(OrtEpFactory* self, const OrtHardwareDevice* const* devices,
                            const OrtKeyValuePairs* const* metadata, size_t count, const OrtSessionOptions* options,
                            const OrtLogger* logger, OrtEp** out) {
  Ep* ep = calloc(1, sizeof(Ep));
  ep->gain = 1;
  ep->base = (OrtEp){
      .ort_version_supported = ORT_API_VERSION,
      .GetName = ep_name,
      .GetCapability = get_capability,
      .GetKernelRegistry = get_registry,
      .GetPreferredDataLayout = get_layout,
      .ShouldConvertDataLayoutForOp = should_convert,
      .SetDynamicOptions = set_options,
      .OnRunStart = on_run_start,
      .OnRunEnd = on_run_end,
      .CreateProfiler = create_profiler,
      .IsGraphCaptureEnabled = is_capturing,
      .IsGraphCaptured = is_captured,
      .ReplayGraph = replay,
      .OnSessionInitializationEnd = end_initialization,
  };
  *out = &ep->base;
  TRY(api->HasSessionConfigEntry(options, "ep.featureep.capture", &ep->capture));
  return api->HasSessionConfigEntry(options, "ep.featureep.fickle", &ep->fickle);
}

static void release_ep(OrtEpFactory* self, OrtEp* ep) {
  ep_api->ReleaseKernelRegistry(((Ep*)ep)->registry);
  free(ep);
}

/* Freed memory is spoiled and never used again, so that a replay on it gives NaNs. */
static void* allocate(OrtAllocator* self, size_t size) {
  size_t* block = malloc(sizeof(size_t) + size);
  *block = size;
  return block + 1;
}

static void spoil(OrtAllocator* self, void* address) {
  if (address) memset(address, 0xFF, ((size_t*)address)[-1]);
}

static const OrtMemoryInfo* memory_of(const OrtAllocator* self) { return gpu; }

static OrtStatus* create_allocator(OrtEpFactory* self, const OrtMemoryInfo* info, const OrtKeyValuePairs* options,
                                   OrtAllocator** out) {
  *out = malloc(sizeof(OrtAllocator));
  **out = (OrtAllocator){ORT_API_VERSION, allocate, spoil, memory_of, allocate};
  return NULL;
}

static void release_allocator(OrtEpFactory* self, OrtAllocator* allocator) { free(allocator); }
static void release_transfer(OrtDataTransferImpl* self) { free(self); }

static bool can_copy(const OrtDataTransferImpl* self, const OrtMemoryDevice* from, const OrtMemoryDevice* to) {
  return ep_api->MemoryDevice_GetVendorId(from) == 0xFEA7 || ep_api->MemoryDevice_GetVendorId(to) == 0xFEA7;
}

static OrtStatus* copy(OrtDataTransferImpl* self, const OrtValue** from, OrtValue** to, OrtSyncStream** streams, size_t n) {
  for (size_t i = 0, size; i < n; i++) {
    void *source, *target;
    TRY(api->GetTensorData(from[i], (const void**)&source));
    TRY(api->GetTensorMutableData(to[i], &target));
    TRY(api->GetTensorSizeInBytes(to[i], &size));
    if (size) memcpy(target, source, size);
  }
  return NULL;
}

static OrtStatus* create_transfer(OrtEpFactory* self, OrtDataTransferImpl** out) {
  *out = malloc(sizeof(OrtDataTransferImpl));
  **out = (OrtDataTransferImpl){ORT_API_VERSION, release_transfer, can_copy, copy};
  return NULL;
}

static OrtStatus* get_devices(OrtEpFactory* self, const OrtHardwareDevice* const* hardware, size_t hardware_count,
                              OrtEpDevice** devices, size_t room, size_t* count) {
  *count = 0;
  for (size_t i = 0; i < hardware_count && !*count; i++) {
    if (api->HardwareDevice_Type(hardware[i]) != OrtHardwareDeviceType_CPU) continue;
    for (; *count < 2; ++*count) TRY(ep_api->CreateEpDevice(self, hardware[i], NULL, NULL, &devices[*count]));
    TRY(ep_api->EpDevice_AddAllocatorInfo(devices[1], gpu));
  }
  return NULL;
}

static OrtStatus* object(OrtEpFactory* self, const OrtHardwareDevice* hardware, OrtDeviceEpIncompatibilityDetails* out) {
  return ep_api->DeviceEpIncompatibilityDetails_SetDetails(out, 1, 0, "it needs a CPU");
}

static const char* factory_name(const OrtEpFactory* self) { return "FeatureEp"; }
static const char* version(const OrtEpFactory* self) { return "1.0.0"; }

OrtStatus* CreateEpFactories(const char* name, const OrtApiBase* base, const OrtLogger* logger, OrtEpFactory** factories,
                             size_t room, size_t* count) {
  api = base->GetApi(ORT_API_VERSION);
  ep_api = api->GetEpApi();
  if (!gpu) TRY(api->CreateMemoryInfo_V2("Features", OrtMemoryInfoDeviceType_GPU, 0xFEA7, 0, 0, 0, OrtDeviceAllocator, &gpu));
  *count = 1;
  *factories = malloc(sizeof(OrtEpFactory));
  **factories = (OrtEpFactory){
      .ort_version_supported = ORT_API_VERSION,
      .GetName = factory_name,
      .GetVendor = factory_name,
      .GetVersion = version,
      .GetSupportedDevices = get_devices,
      .GetHardwareDeviceIncompatibilityDetails = object,
      .CreateEp = create_ep,
      .ReleaseEp = release_ep,
      .CreateAllocator = create_allocator,
      .ReleaseAllocator = release_allocator,
      .CreateDataTransfer = create_transfer,
  };
  log_calls(api, &ep_api, *factories);
  return NULL;
}

OrtStatus* ReleaseEpFactory(OrtEpFactory* factory) {
  free(factory);
  return NULL;
}
