/* The reference networks by name. */
#include "models.h"
#include <string.h>

enum { MOBILENET_SMALL, MOBILENET, DIRACNET_16_1, DIRACNET_28_4, REDNET26, RESNET18, MODELS };

static const fg_model_info models[MODELS] = {
    [MOBILENET_SMALL] = {"mobilenet-small", "conv_stem", "classifier", 1, 28, 10},
    [MOBILENET] = {"mobilenet", "conv_stem", "classifier", 3, 224, 1000},
    [DIRACNET_16_1] = {"diracnet-16-1", "conv", "fc", 1, 28, 10},
    [DIRACNET_28_4] = {"diracnet-28-4", "conv", "fc", 3, 32, 10},
    [REDNET26] = {"rednet26", "stem.conv1", "fc", 3, 224, 1000},
    [RESNET18] = {"resnet18", "conv1", "fc", 3, 224, 1000},
};

const fg_model_info *fg_model_at(size_t index) {
    return index < MODELS ? &models[index] : NULL;
}

const fg_model_info *fg_model_named(const char *name) {
    for (size_t i = 0; name && i < MODELS; i++)
        if (strcmp(models[i].name, name) == 0)
            return &models[i];
    return NULL;
}

static fg_module *build(fg_context *fg, ptrdiff_t model, int channels, int classes) {
    switch (model) {
    case MOBILENET_SMALL: return fgi_mobilenet(fg, channels, classes, 16, 1);
    case MOBILENET: return fgi_mobilenet(fg, channels, classes, 32, 2);
    case DIRACNET_16_1: return fgi_diracnet(fg, channels, classes, 16, 1);
    case DIRACNET_28_4: return fgi_diracnet(fg, channels, classes, 28, 4);
    case REDNET26: return fgi_rednet26(fg, channels, classes);
    default: return fgi_resnet18(fg, channels, classes);
    }
}

fg_module *fg_model_new(fg_context *fg, const char *name, int channels, int classes) {
    const fg_model_info *info = fg_model_named(name);
    if (!info) {
        char known[MODELS * 24];
        for (int i = 0, length = 0; i < MODELS; i++)
            length += sprintf(known + length, "%s%s", i ? ", " : "", models[i].name);
        fg_fail(fg, FG_INVALID, "there is no model \"%s\"; the models are %s", name ? name : "", known);
        return NULL;
    }
    fg_module *net = build(fg, info - models, channels, classes);
    if (fg_error(fg) == FG_OK)
        return net;
    fg_module_free(net);
    return NULL;
}
