#include "host_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <random>
#include <stdexcept>
#include <system_error>

#ifdef KVPLUG_WITH_CUDA
#include "gpu_runtime.h"
#endif

// The headers of conda's compilers, among others, are older than these.
#ifndef MFD_ALLOW_SEALING
#define MFD_CLOEXEC 1
#define MFD_ALLOW_SEALING 2
#endif
#ifndef F_ADD_SEALS
#define F_ADD_SEALS 1033
#define F_SEAL_SEAL 1
#define F_SEAL_SHRINK 2
#define F_SEAL_GROW 4
#endif
#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

namespace kvplug {

static const uint64_t kPageBytes = sysconf(_SC_PAGESIZE);
// What one page table maps.
static const uint64_t kHugePageBytes = kPageBytes / sizeof(uint64_t) * kPageBytes;

int create_sealed_memory(const std::string& name, uint64_t size) {
    const int descriptor = syscall(SYS_memfd_create, name.c_str(), MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (descriptor < 0) throw std::system_error(errno, std::generic_category(), "creating shared memory");
    if (ftruncate(descriptor, size) != 0 || fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
        const int error = errno;
        close(descriptor);
        throw std::system_error(error, std::generic_category(), "sizing shared memory");
    }
    return descriptor;
}

AlignedMapping::AlignedMapping(int descriptor, uint64_t size) : room_bytes_(size + kHugePageBytes), process_(getpid()) {
    room_ = mmap(nullptr, room_bytes_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room_ == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mapping host memory");
    if (mmap(address(), size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, descriptor, 0) == MAP_FAILED) {
        const int error = errno;
        munmap(room_, room_bytes_);
        throw std::system_error(error, std::generic_category(), "mapping host memory");
    }
    // A forked child that outlived its parent would keep the whole pool alive.
    madvise(address(), size, MADV_DONTFORK);
}

AlignedMapping::~AlignedMapping() {
    if (getpid() == process_) munmap(room_, room_bytes_);  // in a child, something else may be at this address
}

void* AlignedMapping::address() const {
    return static_cast<char*>(room_) + -reinterpret_cast<uint64_t>(room_) % kHugePageBytes;
}

HostMemory::HostMemory(void* address, uint64_t size, uint64_t piece_bytes)
    : ChunkMemory(address, size, piece_bytes, false) {
    if (piece_bytes == 0 || piece_bytes % kPageBytes != 0 || address_ % kPageBytes != 0) {
        throw std::invalid_argument("host memory and its pieces must begin on page boundaries");
    }
}

void HostMemory::fault_in(uint64_t offset, uint64_t length) const {
    check_range(offset, length);
    const uint64_t begin = address_ + offset / kPageBytes * kPageBytes, end = address_ + offset + length;
    if (madvise(reinterpret_cast<void*>(begin), end - begin, MADV_POPULATE_WRITE) == 0) return;
    if (errno != EINVAL) throw std::system_error(errno, std::generic_category(), "faulting in host memory");
    // Before Linux 5.14. Reading a page of shared memory allocates it too.
    for (uint64_t page = begin; page < end; page += kPageBytes) (void)*reinterpret_cast<volatile char*>(page);
}

bool HostMemory::allocate_huge_pages(uint64_t offset, uint64_t length) const {
    check_range(offset, length);
    // The kernel needs a small page to begin from, and puts the huge page on that page's NUMA node. Interleaving picks
    // the node by a page's number, so the first page of every huge page would be on the same node. A random page is
    // used instead.
    std::minstd_rand chance(offset / kPageBytes + 1);
    chance.discard(1);  // the first number follows the seed closely
    for (uint64_t at = 0; at < length; at += kHugePageBytes) {
        fault_in(offset + at + chance() % std::min(kHugePageBytes, length - at), 1);
    }
    // With EAGAIN, some page is in use just now, and stays small.
    return madvise(reinterpret_cast<void*>(address_ + offset), length, MADV_COLLAPSE) == 0 || errno == EAGAIN;
}

#ifdef KVPLUG_WITH_CUDA

void HostMemory::pin_next_piece(int device) {
    const std::lock_guard lock(pinning_);
    const uint64_t length = std::min(piece_bytes_, size_ - pinned_bytes_);
    if (length == 0) return;
    const DeviceScope scope(device);
    check(cudaHostRegister(reinterpret_cast<void*>(address_ + pinned_bytes_), length,
                           cudaHostRegisterPortable | cudaHostRegisterMapped),
          "cudaHostRegister");
    pinning_device_ = device;
    pinned_bytes_ += length;
}

void HostMemory::unpin_last_piece() noexcept {
    const std::lock_guard lock(pinning_);
    if (pinned_bytes_ == 0) return;
    pinned_bytes_ = (pinned_bytes_ - 1) / piece_bytes_ * piece_bytes_;
    clean_up_on(pinning_device_, [&] { cudaHostUnregister(reinterpret_cast<void*>(address_ + pinned_bytes_)); });
}

#else

void HostMemory::pin_next_piece(int) { throw std::runtime_error("kvplug was built without CUDA"); }
void HostMemory::unpin_last_piece() noexcept {}

#endif

}  // namespace kvplug
