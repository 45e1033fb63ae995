/* The OrtEp: one session's instance, which claims nodes and compiles them. */
#include "sample.h"

typedef struct {
  OrtEp base;
  const OrtLogger* logger;
  OrtKernelRegistry* registry;
  ContextConfig context;
  long delay_us;
  size_t max_nodes; /* In one partition. */
} Ep;

static const char* get_name(const OrtEp* self) { return EP_NAME; }

static OrtStatus* is_fusable(const OrtNode* node, bool* fusable) {
  const char *type, *domain;
  const OrtValueInfo* output;
  const OrtTypeInfo* info;
  const OrtTensorTypeAndShapeInfo* tensor = NULL;
  ONNXTensorElementDataType element = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  int version;
  *fusable = false;
  TRY(api->Node_GetOperatorType(node, &type));
  TRY(api->Node_GetDomain(node, &domain));
  TRY(api->Node_GetSinceVersion(node, &version));
  /* Before opset 7, broadcasting had other rules. */
  if (*domain || fusable_op(type) == OP_COUNT || version < (fusable_op(type) == OP_RELU ? 6 : 7)) return NULL;
  TRY(api->Node_GetOutputs(node, &output, 1));
  TRY(api->GetValueInfoTypeInfo(output, &info));
  if (info) TRY(api->CastTypeInfoToTensorInfo(info, &tensor));
  if (tensor) TRY(api->GetTensorElementType(tensor, &element));
  *fusable = element == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
  return NULL;
}

/* Nodes that follow one another in sorted order can be fused without making a cycle. */
static OrtStatus* claim(const Ep* ep, const OrtNode** nodes, size_t count, OrtEpGraphSupportInfo* support) {
  for (size_t start = 0, end; start < count; start = end) {
    bool fusable = true, own;
    for (end = start; end < count && end - start < ep->max_nodes; end++) {
      TRY(is_fusable(nodes[end], &fusable));
      if (!fusable) break;
    }
    if (end > start) {
      TRY(ep_api->EpGraphSupportInfo_AddNodesToFuse(support, nodes + start, end - start, NULL));
      continue;
    }
    const OrtKernelDef* kernel;
    TRY(ep_api->EpGraphSupportInfo_LookUpKernel(support, nodes[end], &kernel));
    TRY(is_own_context(nodes[end], &own));
    if (kernel) TRY(ep_api->EpGraphSupportInfo_AddSingleNode(support, nodes[end]));
    if (own) TRY(ep_api->EpGraphSupportInfo_AddNodesToFuse(support, nodes + end, 1, NULL));
    end++;
  }
  return NULL;
}

static OrtStatus* get_capability(OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* support) {
  size_t count;
  TRY(api->Graph_GetNumNodes(graph, &count));
  const OrtNode** nodes = calloc(count + 1, sizeof *nodes);
  OrtStatus* status = api->Graph_GetNodes(graph, nodes, count);
  if (!status) status = claim((Ep*)self, nodes, count, support);
  free(nodes);
  return status;
}

static OrtStatus* make_program(const OrtGraph** graphs, const OrtNode** fused, size_t count, size_t i, Program* out) {
  const OrtNode* nodes[MAX_NODES];
  bool own;
  TRY(api->Graph_GetNodes(graphs[i], nodes, MAX_NODES));
  TRY(is_own_context(nodes[0], &own));
  trace(own ? "Restore" : "Compile");
  return own ? load_context(graphs, count, i, out) : translate(graphs[i], fused[i], out);
}

static OrtStatus* compile(OrtEp* self, const OrtGraph** graphs, const OrtNode** fused, size_t count,
                          OrtNodeComputeInfo** infos, OrtNode** context_nodes) {
  Ep* ep = (Ep*)self;
  TRY(api->Logger_LogMessage(ep->logger, ORT_LOGGING_LEVEL_INFO, "compiling", __FILE__, __LINE__, __func__));
  Program* programs = calloc(count, sizeof(Program));
  OrtStatus* status = NULL;
  for (size_t i = 0; i < count && !status; i++) status = make_program(graphs, fused, count, i, &programs[i]);
  if (!status && ep->context.enable) status = save_context(&ep->context, programs, fused, count, context_nodes);
  for (size_t i = 0; i < count && !status; i++) infos[i] = new_compute_info(&programs[i]);
  free(programs);
  return status;
}

static void release_infos(OrtEp* self, OrtNodeComputeInfo** infos, size_t count) {
  for (size_t i = 0; i < count; i++) free(infos[i]);
}

static OrtStatus* on_run_start(OrtEp* self, const OrtRunOptions* options) {
  trace("OnRunStart");
  return NULL;
}

static OrtStatus* on_run_end(OrtEp* self, const OrtRunOptions* options, bool sync_stream) {
  trace("OnRunEnd %d", sync_stream);
  return NULL;
}

static OrtStatus* create_stream(OrtEp* self, const OrtMemoryDevice* device, OrtSyncStreamImpl** out) {
  return new_stream(((Ep*)self)->delay_us, out);
}

static OrtStatus* get_registry(OrtEp* self, const OrtKernelRegistry** registry) {
  *registry = ((Ep*)self)->registry;
  return NULL;
}

/* Leaves `value` as it is where the session has no such entry. */
static OrtStatus* read_entry(const OrtSessionOptions* options, const char* key, char* value, size_t room) {
  int present;
  TRY(api->HasSessionConfigEntry(options, key, &present));
  return present ? api->GetSessionConfigEntry(options, key, value, &room) : NULL;
}

static OrtStatus* read_count(const OrtSessionOptions* options, const char* key, long* count) {
  char text[32] = "", *end;
  TRY(read_entry(options, key, text, sizeof text));
  if (!*text) return NULL;
  *count = strtol(text, &end, 10);
  return *end || *count < 0 ? fail("an option is not a whole number") : NULL;
}

static OrtStatus* configure(Ep* ep, const OrtSessionOptions* options) {
  long fuse = 1, enable = 0, embed = 0;
  TRY(read_count(options, "ep.sampleep.delay_us", &ep->delay_us));
  TRY(read_count(options, "ep.sampleep.fuse", &fuse));
  TRY(read_count(options, "ep.context_enable", &enable));
  TRY(read_count(options, "ep.context_embed_mode", &embed));
  TRY(read_entry(options, "ep.context_file_path", ep->context.path, sizeof ep->context.path));
  ep->max_nodes = fuse ? MAX_NODES : 1;
  ep->context.enable = enable;
  ep->context.embed = embed;
  return new_registry(&ep->registry);
}

OrtStatus* new_ep(const OrtSessionOptions* options, const OrtLogger* logger, OrtEp** out) {
  Ep* ep = calloc(1, sizeof(Ep));
  ep->logger = logger;
  ep->base = (OrtEp){
      .ort_version_supported = ORT_API_VERSION,
      .GetName = get_name,
      .GetCapability = get_capability,
      .Compile = compile,
      .ReleaseNodeComputeInfos = release_infos,
      .OnRunStart = on_run_start,
      .OnRunEnd = on_run_end,
      .CreateSyncStreamForDevice = create_stream,
      .GetKernelRegistry = get_registry,
  };
  trace("CreateEp");
  OrtStatus* status = configure(ep, options);
  if (status) release_ep(&ep->base);
  *out = status ? NULL : &ep->base;
  return status;
}

void release_ep(OrtEp* self) {
  trace("ReleaseEp");
  ep_api->ReleaseKernelRegistry(((Ep*)self)->registry);
  free(self);
}
