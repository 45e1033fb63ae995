/* The library's two entry points, and the OrtEpFactory that offers the device. */
#include <stdarg.h>

#include "sample.h"

const OrtApi* api;
const OrtEpApi* ep_api;

OrtStatus* fail(const char* message) { return api->CreateStatus(ORT_EP_FAIL, message); }

void trace(const char* format, ...) {
  const char* path = getenv("SAMPLE_EP_TRACE");
  FILE* file = path ? fopen(path, "a") : NULL;
  if (!file) return;
  va_list arguments;
  va_start(arguments, format);
  vfprintf(file, format, arguments);
  va_end(arguments);
  fputc('\n', file);
  fclose(file);
}

typedef struct {
  OrtEpFactory base;
  OrtMemoryInfo* memory;
} Factory;

static const char* get_name(const OrtEpFactory* self) { return EP_NAME; }
static const char* get_vendor(const OrtEpFactory* self) { return "refrt"; }
static const char* get_version(const OrtEpFactory* self) { return "1.0.0"; }
static uint32_t get_vendor_id(const OrtEpFactory* self) { return VENDOR_ID; }
static bool is_stream_aware(const OrtEpFactory* self) { return true; }

/* The device is simulated on the CPU, but its memory is declared as a GPU's, so that a host must copy. */
static OrtStatus* get_devices(OrtEpFactory* self, const OrtHardwareDevice* const* hardware, size_t hardware_count,
                              OrtEpDevice** devices, size_t room, size_t* count) {
  *count = 0;
  for (size_t i = 0; i < hardware_count && *count < room; i++) {
    if (api->HardwareDevice_Type(hardware[i]) != OrtHardwareDeviceType_CPU) continue;
    TRY(ep_api->CreateEpDevice(self, hardware[i], NULL, NULL, &devices[*count]));
    TRY(ep_api->EpDevice_AddAllocatorInfo(devices[(*count)++], ((Factory*)self)->memory));
  }
  return NULL;
}

static OrtStatus* create_ep(OrtEpFactory* self, const OrtHardwareDevice* const* devices,
                            const OrtKeyValuePairs* const* metadata, size_t count, const OrtSessionOptions* options,
                            const OrtLogger* logger, OrtEp** out) {
  return new_ep(options, logger, out);
}

static void factory_release_ep(OrtEpFactory* self, OrtEp* ep) { release_ep(ep); }

static OrtStatus* create_allocator(OrtEpFactory* self, const OrtMemoryInfo* info, const OrtKeyValuePairs* options,
                                   OrtAllocator** out) {
  *out = new_allocator(((Factory*)self)->memory);
  return NULL;
}

static void release_allocator(OrtEpFactory* self, OrtAllocator* allocator) { free(allocator); }

static OrtStatus* create_transfer(OrtEpFactory* self, OrtDataTransferImpl** out) {
  *out = new_transfer();
  return NULL;
}

static OrtStatus* create_stream(OrtEpFactory* self, const OrtMemoryDevice* device, const OrtKeyValuePairs* options,
                                OrtSyncStreamImpl** out) {
  return new_stream(0, out);
}

OrtStatus* CreateEpFactories(const char* name, const OrtApiBase* base, const OrtLogger* logger,
                             OrtEpFactory** factories, size_t room, size_t* count) {
  OrtMemoryInfo* memory;
  *count = 0;
  api = base->GetApi(ORT_API_VERSION);
  if (!api) return base->GetApi(1)->CreateStatus(ORT_EP_FAIL, "the host is too old");
  ep_api = api->GetEpApi();
  if (!room) return fail("there is no room for a factory");
  TRY(api->CreateMemoryInfo_V2("SampleMemory", OrtMemoryInfoDeviceType_GPU, VENDOR_ID, 0, OrtDeviceMemoryType_DEFAULT,
                               0, OrtDeviceAllocator, &memory));
  Factory* factory = malloc(sizeof(Factory));
  factory->memory = memory;
  factory->base = (OrtEpFactory){
      .ort_version_supported = ORT_API_VERSION,
      .GetName = get_name,
      .GetVendor = get_vendor,
      .GetSupportedDevices = get_devices,
      .CreateEp = create_ep,
      .ReleaseEp = factory_release_ep,
      .GetVendorId = get_vendor_id,
      .GetVersion = get_version,
      .CreateAllocator = create_allocator,
      .ReleaseAllocator = release_allocator,
      .CreateDataTransfer = create_transfer,
      .IsStreamAware = is_stream_aware,
      .CreateSyncStreamForDevice = create_stream,
  };
  log_calls(api, &ep_api, &factory->base);
  factories[(*count)++] = &factory->base;
  return NULL;
}

OrtStatus* ReleaseEpFactory(OrtEpFactory* factory) {
  trace("ReleaseEpFactory");
  api->ReleaseMemoryInfo(((Factory*)factory)->memory);
  free(factory);
  return NULL;
}
