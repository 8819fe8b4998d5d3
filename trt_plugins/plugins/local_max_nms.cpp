// LocalMaxNMS: (scores, threshold, skip) to (peaks, count).
#include <algorithm>

#include "plugin.h"

namespace tallyrt {
namespace {

// Returns the product of the first `axis_count` dimensions, saturated at INT32_MAX, which exceeds every kernel limit.
int64_t count_elements(const Dims& dims, int32_t axis_count) {
    int64_t product = 1;
    for (int32_t axis = 0; axis < axis_count; ++axis)
        product = std::min<int64_t>(product * std::min<int64_t>(dims.d[axis], INT32_MAX), INT32_MAX);
    return product;
}

class LocalMaxNMS final : public Plugin<LocalMaxNMS> {
public:
    static const Schema& get_schema() {
        static const Schema schema = {"LocalMaxNMS", {{"capacity", 1}}};
        return schema;
    }

    explicit LocalMaxNMS(FieldValues values) : Plugin(std::move(values)) {
        compute_workspace_size({TALLYRT_FP32, TALLYRT_FP32, 1, 1, 1, get_capacity()});
    }

    void check_inputs(const PluginTensorDesc* inputs) const {
        require(count_elements(inputs[1].dims, inputs[1].dims.nbDims) == 1 &&
                    count_elements(inputs[2].dims, inputs[2].dims.nbDims) == 1,
                "threshold and skip must each hold one value");
        compute_workspace_size(describe_problem(inputs[0], inputs[1].type));
    }

    int32_t getNbOutputs() const noexcept override { return 2; }

    int32_t getOutputDataTypes(DataType* outputs, int32_t, const DataType* inputs,
                               int32_t input_count) const noexcept override {
        return run_with_inputs(input_count, [&] {
            require(is_float_type(inputs[0]) && is_float_type(inputs[1]) && inputs[2] == DataType::kINT32,
                    "scores and threshold must be fp32 or fp16, and skip int32");
            outputs[0] = outputs[1] = DataType::kINT32;
        });
    }

    int32_t getOutputShapes(const DimsExprs* inputs, int32_t input_count, const DimsExprs*, int32_t, DimsExprs* outputs,
                            int32_t, IExprBuilder& builder) noexcept override {
        return run_with_inputs(input_count, [&] {
            const int32_t batch_rank = get_batch_rank(inputs[0].nbDims);
            for (int32_t axis = 0; axis < batch_rank; ++axis)
                outputs[0].d[axis] = outputs[1].d[axis] = inputs[0].d[axis];
            outputs[0].nbDims = batch_rank + 1;
            outputs[0].d[batch_rank] = builder.constant(get_capacity());
            outputs[1].nbDims = std::max(batch_rank, 1);
            if (batch_rank == 0) outputs[1].d[0] = builder.constant(1);
        });
    }

    bool supportsFormatCombination(int32_t position, const DynamicPluginTensorDesc* tensors, int32_t,
                                   int32_t) noexcept override {
        const PluginTensorDesc& candidate = tensors[position].desc;
        return candidate.format == TensorFormat::kLINEAR &&
               (position < 2 ? is_float_type(candidate.type) : candidate.type == DataType::kINT32);
    }

    size_t getWorkspaceSize(const DynamicPluginTensorDesc* inputs, int32_t input_count, const DynamicPluginTensorDesc*,
                            int32_t) const noexcept override {
        size_t bytes = 0;
        run_with_inputs(input_count, [&] {
            bytes = compute_workspace_size(describe_problem(get_max_descriptor(inputs[0]), inputs[1].desc.type));
        });
        return bytes;
    }

    int32_t enqueue(const PluginTensorDesc* inputs, const PluginTensorDesc*, const void* const* input_data,
                    void* const* output_data, void* workspace, cudaStream_t stream) noexcept override {
        return catch_errors(getPluginName(), [&] {
            const tallyrt_nms problem = describe_problem(inputs[0], inputs[1].type);
            check_status(tallyrt_local_max_nms(
                &problem, input_data[0], input_data[1], static_cast<const int32_t*>(input_data[2]),
                static_cast<int32_t*>(output_data[0]), static_cast<int32_t*>(output_data[1]), workspace, stream));
        });
    }

private:
    int64_t get_capacity() const { return values_[0]; }

    static int32_t get_batch_rank(int32_t rank) {
        require(rank >= 2, "scores must be [..., H, W]");
        return rank - 2;
    }

    static size_t compute_workspace_size(const tallyrt_nms& problem) {
        size_t bytes = 0;
        check_status(tallyrt_nms_workspace(&problem, &bytes));
        return bytes;
    }

    tallyrt_nms describe_problem(const PluginTensorDesc& scores, DataType threshold) const {
        const int32_t batch_rank = get_batch_rank(scores.dims.nbDims);
        return {get_kernel_type(scores.type), get_kernel_type(threshold),    count_elements(scores.dims, batch_rank),
                scores.dims.d[batch_rank],    scores.dims.d[batch_rank + 1], get_capacity()};
    }
};

}  // namespace

IPluginCreatorInterface* get_local_max_nms_creator() {
    static Creator<LocalMaxNMS> creator;
    return &creator;
}

}  // namespace tallyrt
