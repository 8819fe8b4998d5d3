// What the two plugins share: their integer fields, their creator, and the parts of IPluginV3 that do not vary.
#pragma once

#include <NvInferRuntime.h>

#include <cstdint>
#include <exception>
#include <stdexcept>
#include <string>
#include <vector>

#include "tallyrt_kernels.h"

namespace tallyrt {

using namespace nvinfer1;

constexpr char kNamespace[] = "tallyrt", kVersion[] = "1";

struct Field {
    const char* name;
    int32_t length;
};

// A plugin's name and fields. The fields' values are kept in one list, in this order.
struct Schema {
    const char* name;
    std::vector<Field> fields;
};

using FieldValues = std::vector<int64_t>;

IPluginCreatorInterface* get_gaussian_conv_creator();
IPluginCreatorInterface* get_local_max_nms_creator();

void log_error(const char* plugin, const char* message) noexcept;
FieldValues read_fields(const Schema& schema, const PluginFieldCollection* collection);
// Returns descriptors that point into `values`, which must outlive them. If it is null, they only name the fields.
std::vector<PluginField> describe_fields(const Schema& schema, const int64_t* values);

inline void require(bool condition, const char* message) {
    if (!condition) throw std::invalid_argument(message);
}

inline void check_status(int status) {
    if (status != TALLYRT_OK) throw std::runtime_error(tallyrt_message(status));
}

// Runs `callback`, and turns an exception into a log line and a non-zero status.
template <typename Callback>
int32_t catch_errors(const char* plugin, Callback callback) noexcept {
    try {
        callback();
        return 0;
    } catch (const std::exception& error) {
        log_error(plugin, error.what());
        return 1;
    }
}

inline bool is_float_type(DataType type) { return type == DataType::kFLOAT || type == DataType::kHALF; }
inline int64_t get_kernel_type(DataType type) { return type == DataType::kHALF ? TALLYRT_FP16 : TALLYRT_FP32; }

// Returns a new plugin with the fields that `get_values` returns, or null if they are invalid.
template <typename Derived, typename GetValues>
IPluginV3* create_plugin(GetValues get_values) noexcept {
    IPluginV3* plugin = nullptr;
    catch_errors(Derived::get_schema().name, [&] { plugin = new Derived(get_values()); });
    return plugin;
}

// `Derived` has a static `get_schema()`, a constructor from FieldValues that throws on invalid ones, and
// `check_inputs`, which throws unless the kernels accept these inputs. A plugin has no state but its fields.
template <typename Derived>
class Plugin : public IPluginV3, public IPluginV3OneCore, public IPluginV3OneBuild, public IPluginV3OneRuntime {
public:
    static constexpr int32_t kInputCount = 3;

    explicit Plugin(FieldValues values)
        : values_(std::move(values)),
          fields_(describe_fields(Derived::get_schema(), values_.data())),
          collection_{int32_t(fields_.size()), fields_.data()} {
        for (const int64_t value : values_) cache_id_ += std::to_string(value) + ",";
    }
    Plugin(const Plugin&) = delete;
    Plugin& operator=(const Plugin&) = delete;

    IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
        switch (type) {
            case PluginCapabilityType::kCORE: return static_cast<IPluginV3OneCore*>(this);
            case PluginCapabilityType::kBUILD: return static_cast<IPluginV3OneBuild*>(this);
            case PluginCapabilityType::kRUNTIME: return static_cast<IPluginV3OneRuntime*>(this);
        }
        return nullptr;
    }
    IPluginV3* clone() noexcept override {
        return create_plugin<Derived>([&] { return values_; });
    }
    IPluginV3* attachToContext(IPluginResourceContext*) noexcept override { return clone(); }

    const char* getPluginName() const noexcept override { return Derived::get_schema().name; }
    const char* getPluginVersion() const noexcept override { return kVersion; }
    const char* getPluginNamespace() const noexcept override { return kNamespace; }
    const PluginFieldCollection* getFieldsToSerialize() noexcept override { return &collection_; }
    // Without it, the builder would time each of a network's identical layers again.
    const char* getTimingCacheID() noexcept override { return cache_id_.c_str(); }

    int32_t configurePlugin(const DynamicPluginTensorDesc* inputs, int32_t input_count, const DynamicPluginTensorDesc*,
                            int32_t) noexcept override {
        return run_with_inputs(input_count, [&] {
            const PluginTensorDesc descriptors[] = {get_max_descriptor(inputs[0]), get_max_descriptor(inputs[1]),
                                                    get_max_descriptor(inputs[2])};
            static_cast<Derived*>(this)->check_inputs(descriptors);
        });
    }
    int32_t onShapeChange(const PluginTensorDesc* inputs, int32_t input_count, const PluginTensorDesc*,
                          int32_t) noexcept override {
        return run_with_inputs(input_count, [&] { static_cast<Derived*>(this)->check_inputs(inputs); });
    }

protected:
    static PluginTensorDesc get_max_descriptor(const DynamicPluginTensorDesc& range) {
        PluginTensorDesc desc = range.desc;
        desc.dims = range.max;
        return desc;
    }

    template <typename Callback>
    int32_t run_with_inputs(int32_t input_count, Callback callback) const noexcept {
        return catch_errors(getPluginName(), [&] {
            require(input_count == kInputCount, "it takes three inputs");
            callback();
        });
    }

    const FieldValues values_;

private:
    const std::vector<PluginField> fields_;
    const PluginFieldCollection collection_;
    std::string cache_id_;
};

template <typename Derived>
class Creator final : public IPluginCreatorV3One {
public:
    IPluginV3* createPlugin(const char*, const PluginFieldCollection* collection, TensorRTPhase) noexcept override {
        return create_plugin<Derived>([&] { return read_fields(Derived::get_schema(), collection); });
    }
    const PluginFieldCollection* getFieldNames() noexcept override { return &collection_; }
    const char* getPluginName() const noexcept override { return Derived::get_schema().name; }
    const char* getPluginVersion() const noexcept override { return kVersion; }
    const char* getPluginNamespace() const noexcept override { return kNamespace; }

private:
    const std::vector<PluginField> fields_ = describe_fields(Derived::get_schema(), nullptr);
    const PluginFieldCollection collection_{int32_t(fields_.size()), fields_.data()};
};

}  // namespace tallyrt
