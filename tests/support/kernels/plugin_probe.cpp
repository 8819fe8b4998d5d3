// Takes a plugin through the calls that TensorRT makes when it saves an engine, loads it and runs it.
#include <NvInferRuntime.h>

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

using namespace nvinfer1;
using PluginPointer = std::unique_ptr<IPluginV3>;

extern "C" IPluginCreatorInterface* const* getCreators(int32_t& count);

static IPluginV3OneRuntime& get_runtime(IPluginV3* plugin) {
    return *static_cast<IPluginV3OneRuntime*>(plugin->getCapabilityInterface(PluginCapabilityType::kRUNTIME));
}

// Returns a context's copy of the plugin, made from the fields that a first one serialized. Null if `fields` are
// invalid.
extern "C" IPluginV3* reload_plugin(const char* name, const PluginField* fields, int32_t length) {
    int32_t count;
    IPluginCreatorInterface* const* creators = getCreators(count);
    for (int32_t index = 0; index < count; ++index) {
        auto& creator = *static_cast<IPluginCreatorV3One*>(creators[index]);
        if (std::string(name) != creator.getPluginName()) continue;
        const PluginFieldCollection collection{length, fields};
        PluginPointer built(creator.createPlugin(name, &collection, TensorRTPhase::kBUILD));
        if (!built) return nullptr;
        built = PluginPointer(built->clone());
        const PluginPointer loaded(
            creator.createPlugin(name, get_runtime(built.get()).getFieldsToSerialize(), TensorRTPhase::kRUNTIME));
        return get_runtime(loaded.get()).attachToContext(nullptr);
    }
    return nullptr;
}

// Runs the plugin, and deletes it. A row of `tensors` is an input's type, format, rank and dimensions.
extern "C" int32_t run_plugin(IPluginV3* plugin, const int64_t tensors[3][7], void* const* buffers, void* workspace) {
    const PluginPointer owned(plugin);
    PluginTensorDesc inputs[3] = {};
    for (int index = 0; index < 3; ++index) {
        inputs[index].type = DataType(tensors[index][0]), inputs[index].format = TensorFormat(tensors[index][1]);
        std::copy_n(&tensors[index][3], inputs[index].dims.nbDims = tensors[index][2], inputs[index].dims.d);
    }
    if (const int32_t status = get_runtime(plugin).onShapeChange(inputs, 3, nullptr, 0)) return status;
    return get_runtime(plugin).enqueue(inputs, nullptr, buffers, buffers + 3, workspace, nullptr);
}
