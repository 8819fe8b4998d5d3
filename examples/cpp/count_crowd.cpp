// Counts the people in one image with GauNet's TensorRT engine and the plugin library, with no Python.
//
//   count_crowd libtallyrt_plugins.so bundles/gaunet/engine-cache/*/density.fp16.*.plan crowd.ppm
//
// The image is a binary PPM file, with sides up to the bundle's `tile` (2,048 for the shipped model).
#include <NvInferRuntime.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <iterator>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

constexpr int64_t kSideMultiple = 32;  // of the engine's input

class Logger : public nvinfer1::ILogger {
    void log(Severity severity, const char* message) noexcept override {
        if (severity <= Severity::kWARNING) std::cerr << message << '\n';
    }
};

void require(bool condition, const std::string& message) {
    if (!condition) throw std::runtime_error(message);
}

void check_cuda(cudaError_t status) { require(status == cudaSuccess, cudaGetErrorString(status)); }

using DeviceBuffer = std::unique_ptr<void, decltype(&cudaFree)>;

DeviceBuffer allocate_device_buffer(size_t bytes) {
    void* address;
    check_cuda(cudaMalloc(&address, bytes));
    return {address, cudaFree};
}

struct Image {
    int64_t width = 0, height = 0;
    std::vector<char> rgb;
};

Image read_ppm(const std::string& path) {
    std::ifstream file(path, std::ios::binary);
    std::string magic, comment;
    int64_t header[3] = {};  // width, height and the maximum value
    file >> magic;
    for (int64_t& value : header) {
        while ((file >> std::ws).peek() == '#') std::getline(file, comment);
        file >> value;
    }
    require(file && magic == "P6" && header[2] == 255, path + " is not a readable 8-bit binary PPM file");
    file.get();
    Image image = {header[0], header[1], {std::istreambuf_iterator<char>(file), {}}};
    require(image.width > 0 && image.height > 0 && int64_t(image.rgb.size()) / 3 / image.width >= image.height,
            path + " has fewer pixels than its header states");
    return image;
}

int64_t divide_up(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }

// Sums the density map over the cells that cover the image. The engine sees the image padded with black.
double count_people(nvinfer1::IExecutionContext& context, const Image& image) {
    const int64_t height = divide_up(image.height, kSideMultiple) * kSideMultiple;
    const int64_t width = divide_up(image.width, kSideMultiple) * kSideMultiple;
    require(context.setInputShape("pixels", {3, {height, width, 3}}), "the engine does not take an image of this size");
    const nvinfer1::Dims map_shape = context.getTensorShape("density");
    std::vector<float> density(map_shape.d[0] * map_shape.d[1]);
    const size_t pixel_bytes = height * width * 3, map_bytes = density.size() * sizeof(float);

    const DeviceBuffer pixels = allocate_device_buffer(pixel_bytes);
    const DeviceBuffer device_density = allocate_device_buffer(map_bytes), rates = allocate_device_buffer(map_bytes);
    require(context.setTensorAddress("pixels", pixels.get()) &&
                context.setTensorAddress("density", device_density.get()) &&
                context.setTensorAddress("rates", rates.get()),
            "the engine is not GauNet's density stage");

    const cudaStream_t stream = cudaStreamPerThread;
    check_cuda(cudaMemsetAsync(pixels.get(), 0, pixel_bytes, stream));
    check_cuda(cudaMemcpy2DAsync(pixels.get(), width * 3, image.rgb.data(), image.width * 3, image.width * 3,
                                 image.height, cudaMemcpyHostToDevice, stream));
    require(context.enqueueV3(stream), "the engine failed");
    check_cuda(cudaMemcpyAsync(density.data(), device_density.get(), map_bytes, cudaMemcpyDeviceToHost, stream));
    check_cuda(cudaStreamSynchronize(stream));

    const int64_t cell_side = width / map_shape.d[1];
    double count = 0;
    for (int64_t row = 0; row < divide_up(image.height, cell_side); ++row)
        for (int64_t column = 0; column < divide_up(image.width, cell_side); ++column)
            count += density[row * map_shape.d[1] + column];
    return count;
}

}  // namespace

int main(int argument_count, char** arguments) try {
    require(argument_count == 4, "usage: count_crowd PLUGIN_LIBRARY DENSITY_PLAN IMAGE.ppm");
    const std::string plugin_path = arguments[1], plan_path = arguments[2];
    const Image image = read_ppm(arguments[3]);
    std::ifstream plan_file(plan_path, std::ios::binary);
    const std::vector<char> plan(std::istreambuf_iterator<char>(plan_file), {});
    require(!plan.empty(), "cannot read " + plan_path);
    check_cuda(cudaSetDevice(0));  // first, since TensorRT may crash without a GPU

    Logger logger;
    const std::unique_ptr<nvinfer1::IRuntime> runtime(nvinfer1::createInferRuntime(logger));
    require(runtime != nullptr, "cannot start TensorRT");
    require(runtime->getPluginRegistry().loadLibrary(plugin_path.c_str()), "cannot load " + plugin_path);
    const std::unique_ptr<nvinfer1::ICudaEngine> engine(runtime->deserializeCudaEngine(plan.data(), plan.size()));
    require(engine != nullptr, "cannot load " + plan_path + ": it must come from this TensorRT version and GPU");
    const std::unique_ptr<nvinfer1::IExecutionContext> context(engine->createExecutionContext());
    require(context != nullptr, "cannot create an execution context");
    std::cout << std::fixed << std::setprecision(1) << count_people(*context, image) << '\n';
} catch (const std::exception& error) {
    std::cerr << "count_crowd: " << error.what() << '\n';
    return 1;
}
