/* A small plugin execution provider with a simulated device: memory that the host cannot read, and streams that run
 * on threads of their own. It builds against onnxruntime's header, or against the one that refrt writes:
 *
 *     refrt ep header onnxruntime_c_api.h
 *     cc -shared -fPIC -pthread -I. *.c -o libsample_ep.so
 *
 * Options: delay_us slows every piece of queued work, and fuse=0 makes a partition of each node.
 * The variable SAMPLE_EP_TRACE names a file to which it appends what the host asks of it.
 */
#pragma once
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "onnxruntime_c_api.h"

#pragma GCC visibility push(hidden)

#define EP_NAME "SampleEp"
#define VENDOR_ID 0xF00D
#define MAX_RANK 8
#define MAX_NODES 32
#define MAX_REGISTERS (3 * MAX_NODES)

#define TRY(call)               \
  do {                          \
    OrtStatus* failed = (call); \
    if (failed) return failed;  \
  } while (0)

/* factory.c */
extern const OrtApi* api;
extern const OrtEpApi* ep_api;
OrtStatus* fail(const char* message);
void trace(const char* format, ...);

/* device.c */
typedef enum { OP_ADD, OP_SUB, OP_MUL, OP_RELU, OP_NEG, OP_COUNT } Op;

typedef struct {
  void* data;
  size_t rank;
  int64_t shape[MAX_RANK];
} Tensor;

typedef struct Stream Stream;

void* device_alloc(size_t size);
void device_free(void* address);
void device_hold(void);
void device_unhold(void);
void device_copy(Stream* stream, void* target, const void* source, size_t size);
void device_compute(Stream* stream, Op op, const Tensor* a, const Tensor* b, const Tensor* result);
size_t element_count(const Tensor* tensor);
OrtStatus* input_tensor(OrtKernelContext* context, size_t position, Tensor* tensor);
OrtStatus* output_tensor(OrtKernelContext* context, size_t position, Tensor* tensor);
OrtAllocator* new_allocator(const OrtMemoryInfo* info);
OrtDataTransferImpl* new_transfer(void);

/* streams.c */
OrtStatus* new_stream(long delay_us, OrtSyncStreamImpl** out);
/* Runs `work` on a copy of its argument: later on the stream's thread, or at once if there is no stream. */
void enqueue(Stream* stream, void (*work)(void*), const void* argument, size_t size);

/* program.c. Registers number the inputs first, and then the result of each instruction. */
typedef struct {
  uint32_t input_count, length, output_count;
  struct {
    uint32_t op, a, b;
  } code[MAX_NODES];
  uint32_t outputs[MAX_NODES];
} Program;

Op fusable_op(const char* type);
OrtStatus* names_of(const OrtNode* node, bool outputs, const char** names, size_t* count);
OrtStatus* translate(const OrtGraph* graph, const OrtNode* fused, Program* program);
OrtNodeComputeInfo* new_compute_info(const Program* program);

/* context.c */
typedef struct {
  bool enable, embed;
  char path[4096];
  int files; /* A host compiles each subgraph in a call of its own, and each needs a file. */
} ContextConfig;

OrtStatus* is_own_context(const OrtNode* node, bool* own);
OrtStatus* save_context(ContextConfig*, const Program*, const OrtNode** fused, size_t count, OrtNode** nodes);
OrtStatus* load_context(const OrtGraph** graphs, size_t count, size_t which, Program* program);

/* kernels.c and ep.c */
OrtStatus* new_registry(OrtKernelRegistry** registry);
OrtStatus* new_ep(const OrtSessionOptions* options, const OrtLogger* logger, OrtEp** out);
void release_ep(OrtEp* ep);

/* call_log.c */
void log_calls(const OrtApi* api, const OrtEpApi** ep_api, OrtEpFactory* factory);

#pragma GCC visibility pop
