/* The CUDA runtime, driver and cuDNN of two devices whose memory is the host's.
 *
 * It is preloaded, so PyTorch and Triton find these functions before NVIDIA's. Work is done at once,
 * so streams and events are only numbers. A function declares no more arguments than it reads.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <driver_types.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define DOES_NOTHING(name) int name() { return 0; }
#define GIVES(name, type, value) int name(type *result) { *result = (value); return 0; }

enum { DEVICES = 2, PROCESSORS = 132, SHARED_BYTES = 101376, CUDA_VERSION = 13000 };
static const size_t MEMORY = 80ul << 30;

/* Python sets the two callbacks, and reads which stream is being captured. */
int (*on_launch)(void *function, unsigned programs, unsigned threads, unsigned shared_bytes,
                 void *stream, void **parameters);
void (*on_graph)(int replays);
void *capturing;

/* Each thread has a context: its device plus one, or 0 for none. */
static __thread int context;
static int is_active[DEVICES];

static int device(void) { return context ? context - 1 : 0; }

static void make_context(void) {
    context = device() + 1;
    is_active[device()] = 1;
}

/* The low four bits of a handle are free, and a module keeps its context there. */
static long new_handle(void) {
    static long last = 0x1000;
    return __atomic_add_fetch(&last, 16, __ATOMIC_RELAXED);
}

static int wait_for_device(void) {
    make_context();
    return capturing ? cudaErrorStreamCaptureUnsupported : 0;
}

static int attribute(int which) {
    switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return 9;
    case cudaDevAttrComputeCapabilityMinor: return 0;
    case cudaDevAttrMultiProcessorCount: return PROCESSORS;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxRegistersPerBlock: return 65536;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return SHARED_BYTES;
    default: return 1024;
    }
}

/* Devices */

GIVES(cudaGetDeviceCount, int, DEVICES)
GIVES(cudaGetDevice, int, device())
GIVES(cudaDriverGetVersion, int, CUDA_VERSION)
GIVES(cudaRuntimeGetVersion, int, CUDA_VERSION)
GIVES(cudaDeviceCanAccessPeer, int, 0)
DOES_NOTHING(cudaGetLastError)
DOES_NOTHING(cudaPeekAtLastError)

int cudaSetDevice(int number) {
    if (number < 0 || number >= DEVICES) return cudaErrorInvalidDevice;
    context = number + 1;
    make_context();
    return 0;
}

int cudaDeviceGetAttribute(int *value, int which) {
    *value = attribute(which);
    return 0;
}

int cudaGetDeviceProperties(struct cudaDeviceProp *card) {
    *card = (struct cudaDeviceProp){
        .name = "Simulated card",
        .major = 9,
        .totalGlobalMem = MEMORY,
        .multiProcessorCount = PROCESSORS,
        .warpSize = 32,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 2048,
        .maxBlocksPerMultiProcessor = 32,
        .regsPerBlock = 65536,
        .regsPerMultiprocessor = 65536,
        .sharedMemPerBlock = 49152,
        .sharedMemPerBlockOptin = SHARED_BYTES,
        .sharedMemPerMultiprocessor = SHARED_BYTES,
        .l2CacheSize = 50 << 20,
        .maxThreadsDim = {1024, 1024, 1024},
        .maxGridSize = {INT32_MAX, 65535, 65535},
    };
    return 0;
}

/* Memory. PyTorch's allocator keeps what it has taken, so nothing need be freed. */

DOES_NOTHING(cudaFree)
DOES_NOTHING(cudaFreeHost)

int cudaMalloc(void **memory, size_t size) {
    make_context();
    *memory = mmap(0, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return *memory == MAP_FAILED ? cudaErrorMemoryAllocation : 0;
}

int cudaHostAlloc(void **memory, size_t size) {
    *memory = malloc(size);
    return 0;
}

int cudaMemGetInfo(size_t *unused, size_t *total) {
    *unused = *total = MEMORY;
    return 0;
}

int cudaMemcpyAsync(void *to, void *from, size_t size) {
    make_context();
    memmove(to, from, size);
    return 0;
}

int cudaMemcpy(void *to, void *from, size_t size) {
    memmove(to, from, size);
    return wait_for_device();
}

int cudaMemsetAsync(void *memory, int value, size_t size) {
    memset(memory, value, size);
    return 0;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *found, void *pointer) {
    found->type = cudaMemoryTypeDevice;
    found->device = 0;
    found->devicePointer = pointer;
    found->hostPointer = 0;
    return 0;
}

/* Streams and events */

GIVES(cudaStreamCreateWithPriority, long, (make_context(), new_handle()))
GIVES(cudaStreamCreateWithFlags, long, new_handle())
GIVES(cudaEventCreateWithFlags, long, new_handle())
DOES_NOTHING(cudaEventRecord)
DOES_NOTHING(cudaEventRecordWithFlags)
DOES_NOTHING(cudaEventQuery)
DOES_NOTHING(cudaEventDestroy)
DOES_NOTHING(cudaStreamWaitEvent)
DOES_NOTHING(cudaStreamQuery)

int cudaStreamSynchronize() { return wait_for_device(); }
int cudaDeviceSynchronize() { return wait_for_device(); }
int cudaEventSynchronize() { return wait_for_device(); }

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -5;
    return 0;
}

int cudaStreamGetPriority(void *stream, int *priority) {
    *priority = 0;
    return 0;
}

/* Graphs. There is one at a time, and Python keeps its steps. */

#define THE_GRAPH ((void *)8)

GIVES(cudaGraphInstantiate, void *, THE_GRAPH)
GIVES(cudaGraphInstantiateWithFlags, void *, THE_GRAPH)
DOES_NOTHING(cudaThreadExchangeStreamCaptureMode)
DOES_NOTHING(cudaGraphDestroy)
DOES_NOTHING(cudaGraphExecDestroy)

int cudaStreamIsCapturing(void *stream, int *status) {
    *status = capturing && stream;
    return 0;
}

int cudaStreamGetCaptureInfo(void *stream, int *status, uint64_t *number, void **graph) {
    if (number) *number = 1;
    if (graph) *graph = THE_GRAPH;
    return cudaStreamIsCapturing(stream, status);
}

int cudaStreamBeginCapture(void *stream) {
    capturing = stream;
    on_graph(0);
    return 0;
}

int cudaStreamEndCapture(void *stream, void **graph) {
    capturing = 0;
    *graph = THE_GRAPH;
    return 0;
}

int cudaGraphGetNodes(void *graph, void *nodes, size_t *count) {
    *count = 1;
    return 0;
}

int cudaGraphLaunch() {
    on_graph(1);
    return 0;
}

/* PyTorch's own kernels. `operators.py` does their work, so none of these should matter. */

DOES_NOTHING(cudaFuncSetAttribute)
DOES_NOTHING(cudaLaunchKernel)
DOES_NOTHING(cudaLaunchKernelExC)
DOES_NOTHING(__cudaLaunchKernel)
DOES_NOTHING(__cudaGetKernel)
DOES_NOTHING(__cudaPushCallConfiguration)
DOES_NOTHING(__cudaPopCallConfiguration)
GIVES(cudnnCreate, long, new_handle())
DOES_NOTHING(cudnnSetStream)
DOES_NOTHING(cudnnDestroy)

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                     uint64_t flags, int *status) {
    *function = dlsym(RTLD_DEFAULT, name);
    if (!*function) *function = (void *)cudaFree;
    if (status) *status = 0;
    return 0;
}

/* The driver, which Triton calls */

GIVES(cuDriverGetVersion, int, CUDA_VERSION)
GIVES(cuDeviceGetCount, int, DEVICES)
GIVES(cuCtxGetCurrent, long, context)
GIVES(cuCtxGetDevice, int, device())
GIVES(cuModuleLoadData, long, new_handle() + context)
DOES_NOTHING(cuInit)
DOES_NOTHING(cuFuncSetAttribute)
DOES_NOTHING(cuFuncSetCacheConfig)
DOES_NOTHING(cuModuleUnload)
DOES_NOTHING(cuCtxGetLimit)
DOES_NOTHING(cuCtxSetLimit)
DOES_NOTHING(cuTensorMapEncodeTiled)
DOES_NOTHING(cuTensorMapEncodeIm2col)
DOES_NOTHING(cuOccupancyMaxActiveClusters)

int cuStreamIsCapturing(void *stream, int *status) { return cudaStreamIsCapturing(stream, status); }
int cuDeviceGetAttribute(int *value, int which) { return cudaDeviceGetAttribute(value, which); }

int cuDeviceGet(int *handle, int number) {
    *handle = number;
    return 0;
}

int cuCtxSetCurrent(long given) {
    context = given;
    return 0;
}

int cuDevicePrimaryCtxRetain(long *primary, int number) {
    *primary = number + 1;
    is_active[number] = 1;
    return 0;
}

int cuDevicePrimaryCtxGetState(int number, unsigned *flags, int *active) {
    *flags = 0;
    *active = is_active[number];
    return 0;
}

int cuGetErrorString(int error, const char **text) {
    *text = error == cudaErrorInvalidResourceHandle ? "invalid resource handle" : "simulated failure";
    return 0;
}

int cuModuleGetFunction(long *function, long module) {
    *function = module;
    return 0;
}

int cuFuncGetAttribute(int *value, int which) {
    *value = which == 0 ? 1024 : 0; /* The first is the most threads in a block. */
    return 0;
}

int cuPointerGetAttribute(uint64_t *device_pointer, int which, uint64_t pointer) {
    *device_pointer = pointer;
    return 0;
}

struct launch {
    unsigned grid[3], block[3], shared_bytes;
    void *stream;
};

/* As on a real card, a function runs only in the context that loaded it. */
int cuLaunchKernelEx(struct launch *launch, long function, void **parameters) {
    if ((function & 15) != context) return cudaErrorInvalidResourceHandle;
    return on_launch((void *)function, launch->grid[0], launch->block[0], launch->shared_bytes,
                     launch->stream, parameters);
}
