// Runs a grid's blocks one after another, so it shows races within a block but none between blocks.
#include <pthread.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <thread>

#include "platform.cuh"

namespace tallyrt {
namespace {

pthread_barrier_t block_barrier, launch_barrier;
const std::function<void()>* current_kernel;
std::map<void*, size_t> shared_allocations;
std::mutex allocation_mutex;

// All bits set is NaN, which propagates from any read of unwritten memory to the output.
void poison_memory(void* address, size_t bytes) { std::memset(address, 0xff, bytes); }

// The threads last as long as the process, because a sanitizer takes long to start a thread.
void start_threads() {
    pthread_barrier_init(&block_barrier, nullptr, kBlockSize);
    pthread_barrier_init(&launch_barrier, nullptr, kBlockSize + 1);
    for (unsigned index = 0; index < kBlockSize; ++index) {
        std::thread([index] {
            threadIdx = {index};
            for (;;) {
                pthread_barrier_wait(&launch_barrier);
                (*current_kernel)();
                pthread_barrier_wait(&launch_barrier);
            }
        }).detach();
    }
}

}  // namespace

void __syncthreads() { pthread_barrier_wait(&block_barrier); }

void* allocate_shared_memory(size_t bytes) {
    const std::lock_guard lock(allocation_mutex);
    void* address = std::malloc(bytes);
    poison_memory(address, shared_allocations[address] = bytes);
    return address;
}

void run_grid(const std::function<void()>& run_thread) {
    if (!current_kernel) start_threads();
    current_kernel = &run_thread;
    for (unsigned index = gridDim.x; index--;) {  // in reverse, since a GPU guarantees no order
        blockIdx = {index};
        for (const auto& [address, bytes] : shared_allocations) poison_memory(address, bytes);
        pthread_barrier_wait(&launch_barrier);
        pthread_barrier_wait(&launch_barrier);
    }
}

}  // namespace tallyrt
