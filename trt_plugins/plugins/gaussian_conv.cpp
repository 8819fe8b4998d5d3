// GaussianConv: (x, blur, offsets) to the readings.
#include <algorithm>

#include "plugin.h"

namespace tallyrt {
namespace {

class GaussianConv final : public Plugin<GaussianConv> {
public:
    static const Schema& get_schema() {
        static const Schema schema = {"GaussianConv", {{"channels", 1}, {"window", 2}, {"pads", 4}, {"strides", 2}}};
        return schema;
    }

    explicit GaussianConv(FieldValues values) : Plugin(std::move(values)) {
        base_problem_.channels = values_[0];
        std::copy_n(&values_[1], 2, base_problem_.window);
        std::copy_n(&values_[3], 4, base_problem_.pads);
        std::copy_n(&values_[7], 2, base_problem_.strides);
        // Only the fields can be invalid in an empty batch of images that every window fits.
        tallyrt_gaussian empty_problem = base_problem_;
        empty_problem.height = empty_problem.width = 32, empty_problem.kernels = 1, empty_problem.blur_side = 3;
        check_limits(empty_problem);
    }

    void check_inputs(const PluginTensorDesc* inputs) const {
        const Dims &x = inputs[0].dims, &blur = inputs[1].dims, &offsets = inputs[2].dims;
        require(x.nbDims == 4 && blur.nbDims == 2 && offsets.nbDims == 3 && x.d[1] == base_problem_.channels &&
                    blur.d[0] == blur.d[1] && offsets.d[0] == base_problem_.channels && offsets.d[2] == 2,
                kShapeMessage);
        check_limits(describe_problem(inputs));
    }

    int32_t getNbOutputs() const noexcept override { return 1; }

    int32_t getOutputDataTypes(DataType* outputs, int32_t, const DataType* inputs,
                               int32_t input_count) const noexcept override {
        return run_with_inputs(input_count, [&] {
            require(is_float_type(inputs[0]) && inputs[1] == DataType::kFLOAT && inputs[2] == DataType::kFLOAT,
                    "x must be fp32 or fp16, and blur and offsets fp32");
            outputs[0] = inputs[0];
        });
    }

    int32_t getOutputShapes(const DimsExprs* inputs, int32_t input_count, const DimsExprs*, int32_t, DimsExprs* outputs,
                            int32_t, IExprBuilder& builder) noexcept override {
        return run_with_inputs(input_count, [&] {
            require(inputs[0].nbDims == 4 && inputs[1].nbDims == 2 && inputs[2].nbDims == 3, kShapeMessage);
            using Op = DimensionOperation;
            const auto apply = [&](Op op, const IDimensionExpr* first, const IDimensionExpr* second) {
                require(first && second, "TensorRT could not make a shape expression");
                return builder.operation(op, *first, *second);
            };
            outputs[0].nbDims = 4;
            outputs[0].d[0] = inputs[0].d[0];
            outputs[0].d[1] = apply(Op::kPROD, builder.constant(base_problem_.channels), inputs[2].d[1]);
            for (int axis = 0; axis < 2; ++axis) {
                const int64_t stride = base_problem_.strides[axis];
                const int64_t margin =
                    base_problem_.pads[axis] + base_problem_.pads[axis + 2] + 1 - base_problem_.window[axis] + stride;
                const auto* padded = apply(Op::kSUM, inputs[0].d[2 + axis], builder.constant(margin));
                outputs[0].d[2 + axis] =
                    apply(Op::kFLOOR_DIV, apply(Op::kSUB, padded, inputs[1].d[0]), builder.constant(stride));
            }
        });
    }

    bool supportsFormatCombination(int32_t position, const DynamicPluginTensorDesc* tensors, int32_t,
                                   int32_t) noexcept override {
        const PluginTensorDesc &x = tensors[0].desc, &candidate = tensors[position].desc;
        if (position == kInputCount) return candidate.type == x.type && candidate.format == x.format;
        if (position > 0) return candidate.type == DataType::kFLOAT && candidate.format == TensorFormat::kLINEAR;
        const TensorFormat channels_last = x.type == DataType::kHALF ? TensorFormat::kHWC8 : TensorFormat::kHWC;
        return is_float_type(x.type) && (x.format == TensorFormat::kLINEAR || x.format == channels_last);
    }

    int32_t enqueue(const PluginTensorDesc* inputs, const PluginTensorDesc*, const void* const* input_data,
                    void* const* output_data, void*, cudaStream_t stream) noexcept override {
        return catch_errors(getPluginName(), [&] {
            const tallyrt_gaussian problem = describe_problem(inputs);
            check_status(tallyrt_gaussian_readings(&problem, input_data[0], static_cast<const float*>(input_data[1]),
                                                   static_cast<const float*>(input_data[2]), output_data[0], stream));
        });
    }

private:
    static constexpr char kShapeMessage[] = "x must be [N, channels, H, W], blur [s, s] and offsets [channels, K, 2]";

    static void check_limits(const tallyrt_gaussian& problem) {
        int64_t sides[2];
        check_status(tallyrt_gaussian_sides(&problem, sides));
    }

    // TensorRT gives dimensions in NCHW order and without padding, whatever the format.
    tallyrt_gaussian describe_problem(const PluginTensorDesc* inputs) const {
        tallyrt_gaussian problem = base_problem_;
        problem.type = get_kernel_type(inputs[0].type);
        problem.layout = inputs[0].format == TensorFormat::kHWC8  ? TALLYRT_NHWC8
                         : inputs[0].format == TensorFormat::kHWC ? TALLYRT_NHWC
                                                                  : TALLYRT_NCHW;
        problem.batch = inputs[0].dims.d[0], problem.height = inputs[0].dims.d[2], problem.width = inputs[0].dims.d[3];
        problem.blur_side = inputs[1].dims.d[0], problem.kernels = inputs[2].dims.d[1];
        return problem;
    }

    tallyrt_gaussian base_problem_ = {};  // the part of a problem that the fields give
};

}  // namespace

IPluginCreatorInterface* get_gaussian_conv_creator() {
    static Creator<GaussianConv> creator;
    return &creator;
}

}  // namespace tallyrt
