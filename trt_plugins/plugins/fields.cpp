// Converts a plugin's integer fields to and from a PluginFieldCollection.
#include <algorithm>
#include <cstring>

#include "plugin.h"

namespace tallyrt {
namespace {

// A field that comes out of a plan need not be aligned.
template <typename T>
int64_t read_unaligned(const void* data, int32_t index) {
    T value;
    std::memcpy(&value, static_cast<const char*>(data) + index * sizeof(T), sizeof(T));
    return value;
}

}  // namespace

// ONNX parsers differ in the width that they give an integer attribute. Fields of candidate names are ignored.
FieldValues read_fields(const Schema& schema, const PluginFieldCollection* collection) {
    require(collection != nullptr, "it has no fields");
    const PluginField* end = collection->fields + collection->nbFields;
    FieldValues values;
    for (const Field& field : schema.fields) {
        const PluginField* match = std::find_if(collection->fields, end, [&](const PluginField& candidate) {
            return candidate.name && std::strcmp(candidate.name, field.name) == 0;
        });
        const bool is_int64 = match != end && match->type == PluginFieldType::kINT64;
        if (match == end || !match->data || match->length != field.length ||
            !(is_int64 || match->type == PluginFieldType::kINT32))
            throw std::invalid_argument(std::string("the field ") + field.name + " must hold " +
                                        std::to_string(field.length) + " int32 or int64");
        for (int32_t index = 0; index < field.length; ++index)
            values.push_back(is_int64 ? read_unaligned<int64_t>(match->data, index)
                                      : read_unaligned<int32_t>(match->data, index));
    }
    return values;
}

std::vector<PluginField> describe_fields(const Schema& schema, const int64_t* values) {
    std::vector<PluginField> fields;
    for (const Field& field : schema.fields) {
        fields.emplace_back(field.name, values, PluginFieldType::kINT64, field.length);
        if (values) values += field.length;
    }
    return fields;
}

}  // namespace tallyrt
