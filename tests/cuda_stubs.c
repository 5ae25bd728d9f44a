// CUDA's runtime without a GPU. Memory is the host's and copies are real, but no kernel runs.
// It keeps the rules of stream capture, and counts what a real GPU would be asked to do.
#include <cuda_runtime_api.h>
#include <stdlib.h>
#include <string.h>

// Read by the checks, through ctypes.
int launches, captures, replays, host_reads_in_capture, stale_host_reads, refusals;

typedef struct Read { const void *source; void *content; size_t size; struct Read *next; } Read;
typedef struct { Read *reads; int is_spoiled; } Graph;
static Graph *capturing;

// A real capture is spoiled by any call that makes the host wait.
static cudaError_t waiting(void) {
  if (!capturing) return cudaSuccess;
  refusals++, capturing->is_spoiled = 1;
  return cudaErrorStreamCaptureUnsupported;
}

int launched(void) { return launches++, 0; }

static cudaError_t allocate(void **pointer, size_t size) {
  size_t whole = size + 256 - size % 256;
  *pointer = calloc(1, whole + 256);
  *pointer = (char *)*pointer + 256 - (size_t)*pointer % 256;
  return waiting();
}

static cudaError_t create(void *handle) { return *(void **)handle = malloc(8), cudaSuccess; }

cudaError_t cudaMalloc(void **p, size_t n) { return allocate(p, n); }
cudaError_t cudaMallocHost(void **p, size_t n) { return allocate(p, n); }
cudaError_t cudaHostAlloc(void **p, size_t n, unsigned flags) { return allocate(p, n); }
cudaError_t cudaStreamCreate(cudaStream_t *s) { return create(s); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *s, unsigned flags) { return create(s); }
cudaError_t cudaStreamSynchronize(cudaStream_t s) { return waiting(); }
cudaError_t cudaDeviceSynchronize(void) { return waiting(); }
cudaError_t cudaEventSynchronize(cudaEvent_t e) { return waiting(); }
cudaError_t cudaGetDeviceCount(int *n) { return *n = 1, cudaSuccess; }
cudaError_t cudaGetDevice(int *n) { return *n = 0, cudaSuccess; }
cudaError_t cudaMemGetInfo(size_t *a, size_t *b) { return *a = *b = 1ul << 34, cudaSuccess; }
const char *cudaGetErrorName(cudaError_t e) { return "stub"; }
const char *cudaGetErrorString(cudaError_t e) { return "not permitted while capturing"; }

cudaError_t cudaLaunchHostFunc(cudaStream_t s, cudaHostFn_t function, void *data) {
  return function(data), cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t n, enum cudaMemcpyKind kind) {
  return memmove(to, from, n), waiting();
}

// A captured copy reads the host's memory at each replay, whatever that holds by then.
cudaError_t cudaMemcpyAsync(
    void *to, const void *from, size_t n, enum cudaMemcpyKind kind, cudaStream_t s) {
  if (capturing && kind == cudaMemcpyHostToDevice) {
    Read *read = malloc(sizeof(Read));
    *read = (Read){from, memcpy(malloc(n), from, n), n, capturing->reads};
    capturing->reads = read, host_reads_in_capture++;
  }
  // A kernel that copies to the host does so to read the result at once.
  return memmove(to, from, n), launched(), kind == cudaMemcpyDeviceToHost ? waiting() : 0;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t s, enum cudaStreamCaptureMode mode) {
  return capturing = calloc(1, sizeof(Graph)), cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t s, enum cudaStreamCaptureStatus *status) {
  return *status = capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone, 0;
}

cudaError_t cudaStreamEndCapture(cudaStream_t s, cudaGraph_t *graph) {
  Graph *done = capturing;
  capturing = NULL, *graph = (cudaGraph_t)done;
  return done->is_spoiled ? cudaErrorStreamCaptureInvalidated : (captures++, cudaSuccess);
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *out, cudaGraph_t graph, unsigned long long f) {
  return *out = (cudaGraphExec_t)graph, cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t s) {
  for (Read *read = ((Graph *)graph)->reads; read; read = read->next)
    stale_host_reads += memcmp(read->source, read->content, read->size) != 0;
  return replays++, cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int *n, const void *function, int block, size_t shared, unsigned flags) {
  return *n = 2, cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *found, const void *function) {
  *found = (struct cudaFuncAttributes){.ptxVersion = 90, .maxThreadsPerBlock = 1024};
  return cudaSuccess;
}

// The numbers are an H100's.
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *p, int device) {
  *p = (struct cudaDeviceProp){
      .name = "Stub", .major = 9, .multiProcessorCount = 132, .warpSize = 32,
      .totalGlobalMem = 1ul << 34, .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048,
      .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {2147483647, 65535, 65535},
      .sharedMemPerBlock = 49152, .sharedMemPerBlockOptin = 232448,
      .sharedMemPerMultiprocessor = 233472, .regsPerBlock = 65536, .l2CacheSize = 52428800};
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *n, enum cudaDeviceAttr which, int device) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return *n = 9, cudaSuccess;
    case cudaDevAttrComputeCapabilityMinor: return *n = 0, cudaSuccess;
    case cudaDevAttrMultiProcessorCount: return *n = 132, cudaSuccess;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return *n = 232448, cudaSuccess;
    default: return *n = 1024, cudaSuccess;
  }
}
