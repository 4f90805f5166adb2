#include "checksum.h"

namespace kvplug {

uint64_t checksum(const std::vector<std::pair<const char*, uint64_t>>& pieces) {
    char straddling[kSegmentBytes];
    uint64_t sum = 0, number = 0, gathered = 0;
    for (auto [data, length] : pieces) {
        while (length > 0) {
            const uint64_t taken = smaller(length, kSegmentBytes - gathered);
            if (taken == kSegmentBytes) {
                sum += segment_checksum(data, kSegmentBytes, number++);
            } else {
                memcpy(straddling + gathered, data, taken);
                gathered = (gathered + taken) % kSegmentBytes;
                if (gathered == 0) sum += segment_checksum(straddling, kSegmentBytes, number++);
            }
            data += taken;
            length -= taken;
        }
    }
    return gathered == 0 ? sum : sum + segment_checksum(straddling, gathered, number);
}

}  // namespace kvplug
