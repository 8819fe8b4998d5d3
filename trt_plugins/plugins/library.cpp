// The two functions that TensorRT looks for in a plugin library, and error logging through its logger.
#include <atomic>
#include <cstdio>

#include "plugin.h"

static std::atomic<nvinfer1::ILoggerFinder*> logger_finder{nullptr};

void tallyrt::log_error(const char* plugin, const char* message) noexcept {
    char line[512];
    std::snprintf(line, sizeof line, "%s::%s: %s", kNamespace, plugin, message);
    ILoggerFinder* finder = logger_finder;
    if (ILogger* logger = finder ? finder->findLogger() : nullptr)
        logger->log(ILogger::Severity::kERROR, line);
    else
        std::fprintf(stderr, "%s\n", line);
}

extern "C" void setLoggerFinder(nvinfer1::ILoggerFinder* finder) noexcept { logger_finder = finder; }

extern "C" nvinfer1::IPluginCreatorInterface* const* getCreators(int32_t& count) noexcept {
    nvinfer1::IPluginCreatorInterface* const* creators = nullptr;
    count = 0;
    tallyrt::catch_errors("getCreators", [&] {
        static nvinfer1::IPluginCreatorInterface* const all_creators[] = {tallyrt::get_gaussian_conv_creator(),
                                                                          tallyrt::get_local_max_nms_creator()};
        creators = all_creators, count = 2;
    });
    return creators;
}
