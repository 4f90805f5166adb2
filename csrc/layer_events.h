// The progress of a load by layer on a GPU. The engine's stream waits for each layer, so that its thread need not.
#pragma once

#include <vector>

#include "gpu_runtime.h"
#include "layer_progress.h"

namespace kvplug {

class LayerEvents : public LayerProgress {
  public:
    LayerEvents(int device, size_t layers) : device_(device), events_(layers, nullptr) {}
    // A stream may still be waiting for an event. The driver keeps the event until that wait is over.
    ~LayerEvents() {
        clean_up_on(device_, [&] {
            for (const cudaEvent_t event : events_) {
                if (event) cudaEventDestroy(event);
            }
        });
    }

    // Records that the copies of the first `layers` layers have been queued on `stream`. The device must be current.
    void record(size_t layers, cudaStream_t stream) {
        for (size_t layer = reached(); layer < layers; ++layer) {
            check(cudaEventCreateWithFlags(&events_.at(layer), cudaEventDisableTiming), "cudaEventCreateWithFlags");
            check(cudaEventRecord(events_[layer], stream), "cudaEventRecord");
        }
        reach(layers);
    }

    // Work that is queued on `stream` from now on runs after the layer has arrived.
    void hold_stream(size_t layer, cudaStream_t stream) const {
        // Waiting for an event that has not been recorded does nothing.
        if (layer >= reached()) throw std::invalid_argument("the layer's copy has not been queued");
        const DeviceScope scope(device_);
        check(cudaStreamWaitEvent(stream, events_[layer], 0), "cudaStreamWaitEvent");
    }

  private:
    const int device_;
    std::vector<cudaEvent_t> events_;
};

}  // namespace kvplug
