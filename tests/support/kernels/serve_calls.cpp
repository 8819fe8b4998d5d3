// Calls the kernels for a test, since a sanitizer needs a process of its own.
//
// A call on stdin is a count of buffers, then each one's misalignment, size and bytes; numbers are int64. The first
// buffer is the problem. The status and the buffers' bytes come back on stdout.
#include <cstdio>
#include <vector>

#include "tallyrt_kernels.h"

struct Buffer {
    std::vector<char> bytes;  // exactly sized, so that the sanitizer detects any overrun
    int64_t misalignment;

    size_t size() const { return bytes.size() - misalignment; }
    template <typename T>
    operator T*() {
        return reinterpret_cast<T*>(bytes.data() + misalignment);
    }
};

static int64_t read_int64() {
    int64_t number;
    return std::fread(&number, sizeof number, 1, stdin) ? number : 0;
}

int main() {
    while (const int64_t count = read_int64()) {
        std::vector<Buffer> buffers(count);
        for (Buffer& buffer : buffers) {
            buffer.misalignment = read_int64();
            buffer.bytes = std::vector<char>(buffer.misalignment + read_int64());
            if (std::fread(buffer, 1, buffer.size(), stdin) != buffer.size()) return 1;
        }
        const int64_t status =
            buffers[0].size() == sizeof(tallyrt_gaussian)
                ? tallyrt_gaussian_readings(buffers[0], buffers[1], buffers[2], buffers[3], buffers[4], nullptr)
                : tallyrt_local_max_nms(buffers[0], buffers[1], buffers[2], buffers[3], buffers[4], buffers[5],
                                        buffers[6], nullptr);
        std::fwrite(&status, sizeof status, 1, stdout);
        for (Buffer& buffer : buffers) std::fwrite(buffer, 1, buffer.size(), stdout);
        std::fflush(stdout);
    }
}
