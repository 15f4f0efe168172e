#pragma once

#define RANKWISE_EXPORT extern "C" __attribute__((visibility("default")))
