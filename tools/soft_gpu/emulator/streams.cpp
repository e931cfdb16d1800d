// Streams, events and graphs, with the rules of graph capture.
#include <chrono>

#include "runtime.h"

// These let the Python side put PyTorch's own operators into a graph.
EXPORT void soft_gpu_set_host_node(int (*function)(long)) { state().host_node = function; }

EXPORT int soft_gpu_capturing(void* stream) { return capturing(stream); }

EXPORT void soft_gpu_capture_host_node(long id) {
  state().capture->push_back([id] { return state().host_node(id); });
}

EXPORT void soft_gpu_spoil_capture() { state().spoilt = true; }

RUNTIME cudaDeviceSynchronize() { return state().capture ? spoil("cudaDeviceSynchronize") : ok; }

RUNTIME cudaStreamSynchronize(cudaStream_t stream) {
  return capturing(stream) || unsafe_now() ? spoil("cudaStreamSynchronize") : ok;
}

RUNTIME cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  state().stream_devices[*stream = cudaStream_t(handles += 256)] = device;
  return ok;
}

RUNTIME cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}

RUNTIME cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = cudaEvent_t(new Event);
  return ok;
}

RUNTIME cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

RUNTIME cudaEventDestroy(cudaEvent_t event) {
  delete (Event*)event;
  return ok;
}

RUNTIME cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  *(Event*)event = {
      std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now().time_since_epoch())
          .count(),
      capturing(stream) ? state().capture_id : 0};
  return ok;
}

RUNTIME cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

RUNTIME cudaEventElapsedTime(float* time, cudaEvent_t start, cudaEvent_t end) {
  *time = ((Event*)end)->time - ((Event*)start)->time;
  return ok;
}

RUNTIME cudaEventQuery(cudaEvent_t) { return unsafe_now() ? spoil("cudaEventQuery") : ok; }

RUNTIME cudaEventSynchronize(cudaEvent_t) {
  return unsafe_now() ? spoil("cudaEventSynchronize") : ok;
}

RUNTIME cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  bool captured = state().capture && ((Event*)event)->capture == state().capture_id;
  if (captured && !stream) return spoil("a wait by the default stream");
  if (captured) state().capturing.insert(stream);
  return !captured && capturing(stream) ? spoil("a wait for work outside the graph") : ok;
}

RUNTIME cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  *mode = cudaStreamCaptureMode(std::exchange(capture_mode, *mode));
  return ok;
}

RUNTIME cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  if (state().capture) return fail(801, "two captures at once");
  state().capture = new Graph;
  state().capturing = {stream};
  state().capture_id++;
  state().spoilt = false;
  state().global = mode == cudaStreamCaptureModeGlobal;
  state().capturer =
      mode == cudaStreamCaptureModeRelaxed ? std::thread::id() : std::this_thread::get_id();
  return ok;
}

RUNTIME cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  Graph* made = std::exchange(state().capture, nullptr);
  *graph = state().spoilt ? nullptr : cudaGraph_t(made);
  return state().spoilt ? cudaError_t(last_error = 901) : ok;
}

RUNTIME cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatus(capturing(stream));
  return ok;
}

RUNTIME cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                 unsigned long long* id, cudaGraph_t* graph,
                                 const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                 size_t* dependencies) {
  if (id) *id = state().capture_id;
  if (graph) *graph = cudaGraph_t(state().capture);
  if (dependencies) *dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}

RUNTIME cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = ((Graph*)graph)->size() + idle();
  return ok;
}

RUNTIME cudaGraphInstantiateWithFlags(cudaGraphExec_t* made, cudaGraph_t graph,
                                      unsigned long long) {
  *made = cudaGraphExec_t(new Graph(*(Graph*)graph));
  return ok;
}

RUNTIME cudaGraphDestroy(cudaGraph_t graph) {
  delete (Graph*)graph;
  return ok;
}

RUNTIME cudaGraphExecDestroy(cudaGraphExec_t graph) {
  delete (Graph*)graph;
  return unsafe_now() ? spoil("cudaGraphExecDestroy") : ok;
}

RUNTIME cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  if (capturing(stream)) return spoil("cudaGraphLaunch");
  for (Node& node : *(Graph*)graph)
    if (int error = node()) return cudaError_t(error);
  return ok;
}
