/* The fixed rows of the case table. A new op needs a row in `small`, which a test sees to.
 * In a row, @ stands for the name of an activation. */
#include "cases.h"

#include <stdio.h>
#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

static const char *const small[] = {
    "add x=2,3,4,5 y=2,3,4,5",
    "add x=2,3,4,5 y=3,1,1",
    "sub x=4,1 y=1,5 layouts=st",
    "mul x=2,3,2,5 y=2,3,2,5 layouts=cr",
    "mul x=37 y=37",
    "mul x= y=3,2",
    "div x=3,5 y=5",
    "scale x=3,7 p=-1.5",
    "add_scalar x=3,7 p=0.25",
    "pow x=19 p=2",
    "pow x=19 p=-0.5",
    "pow x=19 p=0",
    "neg x=2,3",
    "abs x=37",
    "exp x=37",
    "log x=37",
    "sqrt x=37",
    "relu x=2,3,3,2",
    "sin x=37",
    "cos x=37",
    "softplus x=37",
    "sigmoid x=37",
    "tanh x=37",
    "hard_sigmoid x=37",
    "ncrelu x=2,3,2,3",
    "ncrelu x=3,16",
    "clamp x=37 p=-1 q=2",
    "clamp x=37 p=-inf q=1",
    "dropout x=2,3,4,2 p=0.3",
    "cast x=5,3",

    "eq x=2,3,4,5 y=2,3,4,5 layouts=cr",
    "ne x=4,9 y=9",
    "lt x=7,1 y=1,5",
    "le x=37 y=",
    "gt x=3,7 y=3,7 layouts=st",
    "ge x=2,3,4 y=3,1",
    "where x=2,3,2,3 y=2,3,2,3 size=2,3,2,3",
    "where x=4,1 y= size=2,1,5",
    "maximum x=3,7 y=7",
    "minimum x=2,3,2,2 y=2,1,2,2 layouts=rs",

    "gather x=3,4,2 y=3,6,2 axes=1",
    "gather x=2,3,3,4 y=2,2,1,5 axes=-1",
    "index_select x=2,4,3,2 y=7 axes=1",
    "index_select x=5,3 y= axes=0",
    "one_hot x=3,4 size=5",

    "sum x=3,4,5",
    "mean x=3,4,5",
    "sum_over x=2,3,4,5 axes=0,2,3",
    "mean_over x=2,3,4,5 axes=2,3",
    "mean_over x=4,5 axes=-1 keep",
    "max_over x=2,3,4 axes=0,2",
    "max_over x=3,5 axes=0 keep layouts=b",
    "argmax x=4,7 axes=1",
    "argmax x=4,7 axes=0 keep layouts=b",
    "softmax x=3,7 axes=1",
    "log_softmax x=2,5,3 axes=1",

    "reshape x=2,3,2,2 y=2,-1",
    "transpose x=2,3,4 axes=0,-1",
    "permute x=2,3,4,2 axes=2,0,3,1",
    "broadcast_to x=3,1 y=2,3,4",
    "slice x=3,9 axes=1 size=1,-1,3",
    "concat x=2,3,2,2 y=2,1,2,2 axes=1",
    "stack x=2,3 axes=-1",
    "squeeze x=2,1,3 axes=1",
    "squeeze x=2,3 axes=0",
    "unsqueeze x=2,3 axes=-2",
    "flip x=2,3,4,2 axes=1,-2",
    "pad_reflect x=2,3,4 axes=2 size=3,1",
    "pad x=2,3,4 axes=1 size=2,1 p=0.5",

    "matmul x=3,4 y=4,5",
    "matmul x=3,4 y=4,5 layouts=tt",
    "matmul x=2,1,3,4 y=3,4,2",
    "matmul x=4 y=4,3",
    "matmul x=2,3,4 y=4",
    "matmul x=5 y=5",
    "linear x=3,5 out=4 bias",
    "linear x=2,3,5 out=4",
    "dgmm x=4,4",
    "dgmm x=4,4 left",
    "dgmm x=3,17 constant=0",
    "cdgmm x=3,5,2",
    "cdgmm x=3,5,2 left",
    "dirac_weight x=3,4,3,3 size=2",
    "dirac_weight x=2,3,1,3 size=1",

    "cross_entropy x=9,5",
    "cross_entropy x=9,5 p=0.1",
    "cross_entropy x=9,5 weighted",
    "cross_entropy x=9,5 p=0.1 weighted layouts=tss",
    "cross_entropy x=2,4,3,2",
    "cross_entropy x=2,4,3,2 p=0.1 weighted size=0 layouts=r",
    "cross_entropy x=2,3,5 unreduced weighted",
    "cross_entropy x=9,5 summed size=255",
    "cross_entropy x=2,4,3 soft p=0.1 weighted",
    "l1_loss x=3,5",
    "huber_loss x=3,5",
    "huber_loss x=3,5 q=0.5 unreduced",
    "mse_loss_with x=3,5 summed",
    "binary_cross_entropy_with x=3,5 y=3,1 weighted unreduced",
    "binary_cross_entropy_with_logits_with x=3,5 y=5 positive weighted",
    "mse_loss x=3,5",
    "binary_cross_entropy x=3,5",
    "binary_cross_entropy_with_logits x=3,5",

    "conv2d x=2,3,5,4 out=4 kernel=3 padding=1 bias",
    "conv2d x=2,4,7,5 out=6 kernel=3,2 stride=2,1 padding=1,0 dilation=1,2 groups=2",
    "conv2d x=2,3,4,5 out=5 kernel=1",
    "conv2d x=2,3,4,5 out=5 kernel=1 stride=2",
    "conv2d x=1,3,4,3 out=2 kernel=1 padding=1 bias",
    "conv2d x=1,2,8,5 out=3 kernel=7,3 stride=2,1 padding=3,1 constant=0",
    "conv2d_depthwise x=2,3,5,6 kernel=3 padding=1",
    "conv2d_depthwise x=1,8,5,6 kernel=3 stride=2 padding=1 bias",
    "conv2d_depthwise x=2,2,6,5 out=6 kernel=2,3 stride=1,2 padding=0,2 dilation=2,1 bias",
    "conv_transpose2d x=2,4,3,2 out=3 kernel=2 stride=2 bias",
    "conv_transpose2d x=1,4,3,4 out=6 groups=2 kernel=3,2 stride=2,1 padding=1,0 output_padding=1,0",
    "conv_transpose2d x=1,3,3,2 groups=3 kernel=3 stride=1,2 padding=2 dilation=3 output_padding=2 bias",
    "interpolate x=2,3,3,2 size=6,5 nearest",
    "interpolate x=1,8,2,3 size=5,6",
    "interpolate x=1,2,7,3 size=3,5 corners",
    "interpolate x=1,2,3,6 size=7,4 bicubic",
    "interpolate x=1,2,1,4 size=3,1 bicubic corners",
    "involution2d x=1,4,4,5 kernel=3 padding=1 groups=2 bias",
    "involution2d x=2,3,7,5 kernel=3,2 stride=2,1 padding=2,1 dilation=2,3",
    "im2col x=2,2,4,5 kernel=3 padding=1",
    "im2col x=3,6,4 kernel=2,3 stride=2,1 padding=0,1 dilation=2,1",
    "col2im x=2,2,4,3 kernel=3 padding=1",
    "col2im x=3,6,4 kernel=2,3 stride=2,1 padding=0,1 dilation=2,1",
    "max_pool2d x=2,3,5,6 kernel=2",
    "max_pool2d x=1,3,6,7 kernel=3 stride=2 padding=1 ceil",
    "max_pool2d x=1,1,18,17 kernel=17,16 stride=1",
    "avg_pool2d x=2,3,5,7 kernel=2 ceil",
    "avg_pool2d x=1,3,6,5 kernel=3,2 stride=2,1 padding=1",
    "adaptive_avg_pool2d x=2,3,5,7 size=3,2",
    "adaptive_avg_pool2d x=2,3,2,3 size=1,1",
    "adaptive_avg_pool2d x=1,2,2,3 size=5,4",

    "moments x=3,4,2,3",
    "moments x=9,5 running",
    "affine_act x=2,3,3,4",
    "affine_act x=2,8,2,3 relu residual",
    "affine_act x=3,5,7 relu6 bare",
    "affine_act x=2,3,2,3 ncrelu",
    "batch_norm x=3,4,2,3 running",
    "batch_norm x=12,5 bare",
    "batch_norm x=2,3,5 eval p=0.01",
    "layer_norm x=2,8,2,3 axes=1 bias",
    "layer_norm x=2,5,3,2 axes=1 bias layouts=r incoming=t",
    "layer_norm x=2,3,19 axes=-1 p=0.1",
    "layer_norm x=7,3 axes=0 bare",
    "group_norm x=2,6,2,3 groups=2 bias",
    "group_norm x=2,3,7 groups=3 bare p=0.1",
    "layer_norm x=9 axes=0 bias constant=0",
    "layer_norm x=3,8 axes=1 bias layouts=bso constant=1",

    "chain x=2,3,2,3 y=2,3,1,1",
    "chain x=2,8,2,1 y=8,1,1 residual",
    "chain x=3,5,2 y=3,1,1 residual relu constant=2",
    "chain x=2,3,2,2 y=2,3,1,1 relu6 constant=0,3,4,5,6",
    "chain x=2,8,1,3 residual shortcut relu",
    "chain x=2,3,2,2 residual shortcut constant=0,3,4",
    "chain x=2,3,2,2 residual shortcut constant=1 layouts=rt incoming=s",
    "chain x=2,3,2,3 pool",
    "chain x=2,8,3,1 pool keep relu twice constant=3,4",
    "chain x=2,8,2,1 y=8,1,1 out=3 kernel=1 norm relu constant=0,3,4,5,6",
    "chain x=2,3,2,2 y=2,1,1,1 out=8 kernel=1 norm twice constant=1,2",
    "chain x=2,8,2,2 out=8 kernel=1 twice measure",
    "chain x=1,3,4,3 out=2 kernel=3 stride=2 padding=1 twice",
    "chain x=1,8,3,2 groups=8 kernel=3 padding=1 norm relu twice",
    "chain x=2,3,3,2 out=4 kernel=3 padding=1 norm ncrelu twice measure",
    "chain x=1,4,3,4 out=8 kernel=2 stride=2 norm ncrelu constant=1",
    "chain x=1,4,3,4 out=8 kernel=3 padding=1 norm ncrelu constant=0,3,4,5,6",
    "chain x=2,2,2,2 out=4 groups=2 kernel=3 padding=1 norm ncrelu",
    "chain x=2,2,3,1 out=4 groups=2 kernel=3 padding=1 norm relu twice",
    "chain x=2,8,2,3 y=5 out=5 kernel=1 scaled",
    "chain x=2,3,3,3 y=8 out=8 kernel=3 padding=1 norm relu scaled constant=0,3,4,5,6",
    "chain x=2,2,4,4 out=6 kernel=3 stride=2 padding=1 expanded norm relu6 measure",
    "chain x=2,3,2,3 out=4 kernel=2,3 padding=1 expanded silu twice constant=2",
    "chain x=2,2,3,2 out=3 kernel=3 padding=1 expanded constant=0 layouts=r incoming=s",
    "chain x=2,8,4,3 kernel=2 maximum measure twice",
    "chain x=1,8,5,4 kernel=3 stride=2 padding=1 maximum norm relu measure twice",
    "chain x=2,3,4,5 kernel=2,3 stride=1,2 padding=1 dilation=2,1 ceil maximum norm constant=0",
};

/* Each of these comes with every activation. p and slope are a leaky ReLU's. */
static const char *const small_activations[] = {
    "@ x=97 p=0.1",
    "affine_act x=2,3,2,3 @",
    "affine_act x=3,9,2 @ slope=0.2 residual",
    "conv2d_fused x=1,3,3,3 out=2 kernel=3,2 padding=1 norm @ slope=0.2 bias",
    "conv2d_fused x=2,8,2,1 out=8 kernel=1 norm @ measure",
    "conv2d_fused x=1,8,3,2 groups=8 kernel=3 padding=1 norm @ measure",
    "chain x=2,3,2,2 y=2,3,1,1 @",
    "chain x=2,3,1,3 y=2,3,1,1 @ residual shortcut",
    "chain x=2,5,2,2 @ pool twice",
    "chain x=1,8,4,3 kernel=2 ceil maximum norm @ twice",
    "chain x=2,8,2,1 y=2,8,1,1 out=8 kernel=1 norm @ twice",
};

/* Each of these comes with every combination of fusions. */
static const char *const small_convolutions[] = {
    "x=2,3,4,3 out=4 kernel=3,2 padding=1",
    "x=2,8,3,2 out=8 kernel=1",
    "x=1,8,5,3 groups=8 kernel=3 stride=2,1 padding=1",
};
static const char *const input_norms[] = {"", " norm", " norm relu", " norm relu6"};
static const char *const measures[] = {"", " measure", " measure running"};
static const char *const biases[] = {"", " bias"};

static const char *const layers[] = {
    "involution2d x=2,32,28,28 kernel=3 padding=1 groups=2",
    "involution2d x=1,64,28,28 kernel=7 padding=3 groups=4",
    "involution2d x=2,128,15,15 kernel=7 stride=2 padding=3 groups=8",
    "involution2d x=2,256,14,14 kernel=7 padding=3 groups=16 bias",
    "involution2d x=3,512,7,7 kernel=7 padding=3 groups=32",
    "involution2d x=1,48,19,33 kernel=5 padding=2 groups=6",
    "involution2d x=2,32,11,17 kernel=5 padding=0,3 groups=2",
    "involution2d x=2,32,18,9 kernel=3 stride=2 padding=1,3 groups=2",
    "linear x=16,1024 out=1000 bias",
    "linear x=128,512 out=10 bias",
    "matmul x=130,300 y=300,70",
    "matmul x=3,65,129 y=129,200 layouts=rt",
    "max_pool2d x=2,64,29,28 kernel=3 stride=2 padding=1",
    "max_pool2d x=4,32,14,14 kernel=2",
    "avg_pool2d x=2,128,15,15 kernel=2 ceil",
    "adaptive_avg_pool2d x=4,512,7,7 size=1,1",
    "mean_over x=4,1024,7,7 axes=2,3",
    "sum_over x=4,196,14,14 axes=0,2,3",
    "sum_over x=3,20001 axes=1",
    "max_over x=5000,9 axes=0",
    "mean x=100003",
    "argmax x=130,1000 axes=1",
    "log_softmax x=33,1000 axes=1",
    "cross_entropy x=130,1000 p=0.1",
    "cross_entropy x=1030,10",
    "cross_entropy x=130,1000 p=0.1 weighted",
    "cross_entropy x=1030,10 p=0.1 weighted",
    "cross_entropy x=2,11,40,41",
    "cross_entropy x=3,21,17,19 p=0.1 weighted unreduced",
    "cross_entropy x=3,2500 summed",
    "conv_transpose2d x=2,64,16,15 out=32 kernel=2 stride=2 bias",
    "conv_transpose2d x=2,256,4,5 out=128 kernel=2 stride=2 bias",
    "conv_transpose2d x=3,64,7,7 out=32 kernel=4 stride=2 padding=1",
    "conv_transpose2d x=3,32,14,13 out=1 kernel=4 stride=2 padding=1 bias",
    "conv_transpose2d x=5,100,1,1 out=64 kernel=7",
    "conv_transpose2d x=2,32,9,10 out=16 kernel=3 stride=2 padding=1 output_padding=1",
    "conv_transpose2d x=2,32,9,10 out=32 kernel=3 padding=1",
    "conv_transpose2d x=2,32,9,10 groups=32 kernel=3 stride=2 padding=1 output_padding=1",
    "interpolate x=2,64,14,13 size=28,26 nearest",
    "interpolate x=2,32,14,13 size=28,26",
    "interpolate x=2,11,7,9 size=56,65 corners",
    "interpolate x=1,16,41,40 size=17,29 bicubic",
    "group_norm x=2,64,14,13 groups=8 bias",
    "group_norm x=2,6,65,64 groups=1 bias",
    "index_select x=300,64 y=1000 axes=0",
    "gather x=4,11,33,32 y=4,1,33,32 axes=1",
    "where x=3,64,14,14 y=64,1,1 size=3,1,14,14",
    "flip x=3,64,14,14 axes=0,3 layouts=r incoming=c",
    "moments x=8,16,28,28 running",
    "moments x=5,1024,3,3 running",
    "moments x=3,17,23,19",
    "affine_act x=4,64,14,14 relu residual",
    "affine_act x=3,2048,7,7 relu residual",
    "affine_act x=5,24,13,11 relu6",
    "affine_act x=5,64,13,11 ncrelu",
    "affine_act x=3,17,9,8 ncrelu",
    "affine_act x=5,17,13,11",
    "affine_act x=4,72,14,14 @",
    "affine_act x=4,64,14,14 @ residual",
    "affine_act x=3,17,9,8 @ residual",
    "batch_norm x=4,128,14,14 running",
    "chain x=3,72,14,13 y=3,72,1,1 @",
    "chain x=3,17,9,8 y=3,17,1,1 relu",
    "chain x=3,96,14,14 y=96,1,1 residual",
    "chain x=5,40,7,9 y=5,1,1,1 residual constant=2",
    "chain x=2,200,7,7 y=2,200,1,1 @ residual shortcut",
    "chain x=3,256,14,14 relu residual shortcut",
    "chain x=3,17,9,8 y=17,1,1 relu residual shortcut",
    "chain x=3,72,28,27 @ pool keep twice",
    "chain x=5,1280,7,7 relu6 pool",
    "chain x=3,17,9,8 @ pool twice",
    "chain x=2,64,29,28 kernel=3 stride=2 padding=1 maximum norm @",
    "chain x=3,40,14,15 kernel=2 maximum norm @ twice",
    "chain x=2,264,9,12 kernel=2,3 stride=2 padding=1,0 ceil maximum norm measure",
    "chain x=3,17,9,8 kernel=3 stride=2 maximum norm relu6 twice",
    "chain x=3,17,9,8 kernel=2 maximum norm measure",
    "chain x=5,256,3,3 kernel=3 maximum norm gelu",
    "chain x=5,72,15,14 kernel=2 maximum measure twice",
    "chain x=3,24,13,14 kernel=3 stride=2 padding=1 maximum measure",
    "chain x=3,64,14,13 y=40 out=40 kernel=3 padding=1 norm relu scaled",
    "chain x=3,72,14,13 y=24 out=24 kernel=1 norm relu6 scaled",
    "chain x=3,16,28,27 y=3,16,1,1 out=16 kernel=1 norm relu measure",
    "chain x=3,72,14,13 y=3,72,1,1 out=40 kernel=1 norm @ measure",
    "chain x=3,184,14,14 y=3,184,1,1 out=80 kernel=1 norm @ measure twice",
    "chain x=5,480,7,7 y=5,480,1,1 out=112 kernel=1 norm @ measure",
    "chain x=7,1152,3,3 y=7,1152,1,1 out=320 kernel=1 norm @ measure",
    "chain x=3,17,9,8 y=3,17,1,1 out=24 kernel=1 norm @ twice",
    "chain x=2,24,28,27 out=144 kernel=1 twice measure",
    "chain x=2,32,14,14 out=192 kernel=1 norm twice measure",
    "chain x=2,160,7,7 out=960 kernel=1 twice measure",
    "chain x=2,256,14,14 out=64 kernel=1 twice measure",
    "chain x=1,1024,7,7 out=256 kernel=1 twice measure",
    "chain x=2,64,15,14 out=128 kernel=1 stride=2 twice measure",
    "chain x=2,64,14,14 out=64 kernel=3 padding=1 twice measure",
    "chain x=2,32,15,14 out=48 kernel=3 stride=2 padding=1 norm relu twice",
    "chain x=2,64,16,16 out=64 kernel=3 padding=1 norm ncrelu measure",
    "chain x=3,17,15,14 out=20 kernel=3 stride=2 padding=1 norm ncrelu twice",
    "chain x=2,96,14,13 groups=96 kernel=7 padding=3 twice",
    "chain x=2,40,14,13 groups=40 kernel=3 stride=2 padding=1 norm @ twice measure",
    "layer_norm x=2,96,13,11 axes=1 bias",
    "layer_norm x=3,40,9,7 axes=1 bias constant=0",
    "layer_norm x=3,37,200 axes=-1 constant=1",
    "layer_norm x=3,384,7,5 axes=1 bias",
    "layer_norm x=1,768,7,7 axes=1 bias layouts=o",
    "layer_norm x=11,4096 axes=1 bias",
    "layer_norm x=9,8200 axes=1 bias",
    "layer_norm x=5,4099 axes=1 bias",
    "layer_norm x=13001,6 axes=1 bias",
    "ncrelu x=3,64,14,14",
    "ncrelu x=3,17,13,11",
    "relu6 x=3,40,31,29",
    "gelu x=70001",
    "dropout x=70001 p=0.5",
    "add x=3,64,14,14 y=3,64,14,14",
    "add x=3,64,14,14 y=3,64,14,14 layouts=cr",
    "mul x=8,3,64,65 y=8,3,64,65",
    "mul x=4,96,14,14 y=4,96,1,1",
    "dgmm x=130,1024",
    "dgmm x=130,1024 left",
    "dgmm x=1031,67",
    "cdgmm x=70,1024,2",
    "cdgmm x=67,515,2 left",
    "im2col x=2,64,14,14 kernel=3 padding=1",
    "im2col x=2,16,15,17 kernel=3 stride=2 padding=1 layouts=r incoming=r",
    "col2im x=2,32,14,14 kernel=3 padding=1",
    "dirac_weight x=64,128,3,3 size=2",
    "dirac_weight x=5,600,3,3 size=2",
    "dirac_weight x=70,135,3,3 size=3",
    "dirac_weight x=7,6,2,3 size=2",
    /* Many rows or long ones, rows that are all padding, strides beyond the kernel, and images of one row or pixel */
    "matmul x=1601,19 y=19,21",
    "chain x=1,40,4,1100 out=16 kernel=3,2 padding=1,0 norm relu measure twice",
    "chain x=3,16,3,300 out=16 kernel=2,1 padding=3,0 norm @ measure",
    "chain x=2,32,41,50 out=16 kernel=2,3 stride=5,4 padding=1,2 dilation=3,1 norm relu twice",
    "chain x=3,32,1,700 out=32 groups=2 kernel=1,4 stride=1,3 padding=0,5 dilation=1,2 twice measure",
    "chain x=130,16,1,1 out=16 kernel=3 stride=2 padding=1 twice",
    /* Few channels in a long row of taps, which a CPU's bf16 unit reads as one pixel */
    "conv2d x=2,15,5,23 out=40 kernel=1,7 stride=1,3 padding=0,8 bias constant=0",
    "conv2d x=3,5,17,3 out=33 kernel=4,6 stride=3,1 padding=2,4 dilation=2,1 constant=0",
    /* Many weights and few pixels, for which a CPU's threads share Winograd's planes */
    "chain x=3,150,8,11 out=170 kernel=3 padding=1 norm relu measure twice",
    "conv2d x=1,170,15,16 out=150 kernel=3 padding=2 dilation=2 bias constant=1",
    "conv2d x=1,150,9,10 out=170 kernel=5 padding=2 constant=0",
};

static const char *const layer_convolutions[] = {
    /* Stems */
    "x=4,1,28,28 out=16 kernel=3 padding=1",
    "x=2,3,45,48 out=32 kernel=3 stride=2 padding=1",
    "x=2,3,32,32 out=64 kernel=3 padding=1",
    "x=1,3,46,50 out=64 kernel=7 stride=2 padding=3",
    /* Depthwise */
    "x=3,16,28,28 groups=16 kernel=3 padding=1",
    "x=1,32,37,112 groups=32 kernel=3 padding=1",
    "x=3,32,28,28 groups=32 kernel=3 stride=2 padding=1",
    "x=1,64,25,57 groups=64 kernel=3 stride=2 padding=1",
    "x=2,128,14,14 groups=128 kernel=3 padding=1",
    "x=5,128,7,7 groups=128 kernel=3 stride=2 padding=1",
    "x=9,256,4,4 groups=256 kernel=3 padding=1",
    "x=1,512,14,14 groups=512 kernel=3 stride=2 padding=1",
    "x=17,512,2,2 groups=512 kernel=3 padding=1",
    "x=2,1024,7,7 groups=1024 kernel=3 padding=1",
    "x=1,96,20,23 groups=96 kernel=7 padding=3",
    "x=2,24,19,17 groups=24 kernel=5 stride=2 padding=2",
    "x=2,40,9,16 groups=40 kernel=5 padding=1,4",
    "x=3,16,6,9 groups=16 kernel=3 padding=0,4",
    "x=3,17,9,15 groups=17 kernel=3 padding=1",
    "x=3,3,10,13 groups=3 kernel=3 stride=2 padding=1,3",
    "x=2,17,19,17 groups=17 kernel=7,3 stride=2,1 padding=3,1",
    "x=2,32,15,17 groups=32 kernel=3 padding=2 dilation=2",
    "x=2,16,15,17 groups=16 out=32 kernel=3 padding=1",
    /* Pointwise */
    "x=3,16,28,28 out=32 kernel=1",
    "x=2,32,27,29 out=64 kernel=1",
    "x=3,64,14,14 out=64 kernel=1",
    "x=3,64,14,14 out=128 kernel=1",
    "x=2,128,14,14 out=128 kernel=1",
    "x=5,128,7,7 out=256 kernel=1",
    "x=3,256,7,7 out=256 kernel=1",
    "x=9,256,4,4 out=512 kernel=1",
    "x=1,512,7,7 out=512 kernel=1",
    "x=5,1024,2,2 out=1024 kernel=1",
    "x=2,256,14,14 out=64 kernel=1",
    "x=2,64,14,14 out=16 kernel=1",
    "x=2,16,14,14 out=196 kernel=1",
    "x=2,8,28,28 out=18 kernel=1",
    "x=2,17,13,11 out=24 kernel=1",
    "x=2,64,15,14 out=128 kernel=1 stride=2",
    /* Dense */
    "x=2,32,28,28 out=16 kernel=3 padding=1",
    "x=2,64,14,14 out=64 kernel=3 padding=1",
    "x=2,64,15,14 out=128 kernel=3 stride=2 padding=1",
    "x=2,24,18,22 out=40 kernel=3 stride=2 padding=1",
    "x=2,128,7,7 out=128 kernel=3 padding=1",
    "x=1,256,5,6 out=256 kernel=3 padding=1",
    "x=2,17,13,11 out=24 kernel=5 padding=2",
    "x=2,24,15,11 out=17 kernel=7,3 stride=2,1 padding=3,1",
    "x=2,64,13,12 out=96 groups=4 kernel=3 padding=2 dilation=2",
};
/* As the layers of a network are called: on their own, between two norms, in two ways that take turns, and after a
 * smooth activation. */
static const char *const usual_fusions[] = {"", " norm relu6 measure running"};
static const char *const other_fusions[] = {
    " measure constant=0",         " norm relu bias",       " measure bias",     " norm measure",
    " norm relu constant=3,4,5,6", " norm relu constant=1", " norm relu measure"};
static const char *const smooth_fusions[] = {" norm @ measure running", " norm @ bias", " norm @ measure",
                                             " norm @ constant=0,3,4,5,6", " norm @ measure constant=1"};

static const char *const large[] = {
    "conv2d_fused x=5,32,112,112 groups=32 kernel=3 padding=1 norm relu6 measure running",
    "conv2d_fused x=3,64,112,112 groups=64 kernel=3 stride=2 padding=1 norm relu6 measure",
    "conv2d_fused x=24,512,14,14 groups=512 kernel=3 padding=1 norm relu6 measure",
    "conv2d_fused x=5,32,112,112 out=64 kernel=1 norm relu6 measure running",
    "conv2d_fused x=13,64,56,55 out=128 kernel=1 norm relu6 measure",
    "conv2d_fused x=25,128,28,27 out=128 kernel=1 norm relu6 measure",
    "conv2d_fused x=9,256,28,27 out=256 kernel=1 norm relu measure",
    "conv2d_fused x=3,16,111,113 out=96 kernel=1 norm measure",
    "conv2d_fused x=4,3,224,224 out=32 kernel=3 stride=2 padding=1 measure constant=0",
    "conv2d_fused x=32,32,32,32 out=32 kernel=3 padding=1 norm relu measure",
    "conv2d_fused x=3,96,56,56 groups=96 kernel=3 padding=1 norm @ measure",
    "conv2d_fused x=3,72,56,56 groups=72 kernel=5 stride=2 padding=2 norm @ measure",
    "conv2d_fused x=5,32,112,112 out=16 kernel=1 norm @ measure running",
    "conv2d_fused x=13,64,56,55 out=128 kernel=1 norm @ measure",
    "conv2d_fused x=9,256,28,27 out=256 kernel=1 norm @ bias",
    "conv2d_fused x=32,32,32,32 out=32 kernel=3 padding=1 norm @ measure",
    "affine_act x=8,64,56,56 @ residual",
    "chain x=5,32,112,112 y=5,32,1,1 out=16 kernel=1 norm @ measure",
    "chain x=37,240,14,14 y=37,240,1,1 out=80 kernel=1 norm @ measure",
    "chain x=9,96,56,56 @ pool twice",
    "chain x=8,96,56,56 y=96,1,1 residual",
    "chain x=8,64,56,56 relu residual shortcut",
    "chain x=5,64,111,112 kernel=3 stride=2 padding=1 maximum norm relu",
    "chain x=41,128,29,28 kernel=2 maximum measure",
    "chain x=30,40,25,21 out=72 kernel=3 padding=1 norm ncrelu measure",
    "chain x=45,72,23,14 y=48 out=48 kernel=3 padding=1 norm relu scaled",
    "chain x=11,16,56,55 y=256 out=256 kernel=1 norm relu scaled",
    "chain x=22,128,28,28 y=512 out=512 kernel=1 norm relu scaled",
    "chain x=13,24,56,55 out=144 kernel=1 twice measure",
    "chain x=31,16,58,60 out=88 kernel=3 stride=2 padding=1 expanded norm silu measure",
    "chain x=45,24,38,36 out=144 kernel=3 stride=2 padding=1 expanded twice",
    "involution2d x=6,64,56,56 kernel=7 padding=3 groups=4",
    "affine_act x=8,64,56,56 relu residual",
    "cross_entropy x=9,11,128,127",
    "cross_entropy x=3,32,77,71 p=0.1 weighted unreduced",
    "cross_entropy x=3,3,77,71 summed size=1",
    "conv_transpose2d x=8,64,64,64 out=32 kernel=2 stride=2 bias",
    "interpolate x=8,32,56,56 size=112,112",
    "moments x=8,64,56,56",
    "layer_norm x=21,72,56,55 axes=1 bias",
    "layer_norm x=13,520,28,27 axes=1 bias",
    "layer_norm x=701,4104 axes=1 bias",
    "ncrelu x=8,64,56,56",
    "dgmm x=300,8192",
    "mul x=40,3,128,128 y=40,3,128,128",
};

static bool row(char text[CASE_TEXT], const char *pattern, const case_op *activation) {
    const int before = (int)strcspn(pattern, "@");
    if (!pattern[before])
        return snprintf(text, CASE_TEXT, "%s", pattern) > 0;
    return snprintf(text, CASE_TEXT, "%.*s%s%s", before, pattern, activation->name, pattern + before + 1) > 0;
}

static bool fused_row(char text[CASE_TEXT], const char *geometry, const char *a, const char *b, const char *c) {
    return snprintf(text, CASE_TEXT, "conv2d_fused %s%s%s%s", geometry, a, b, c) > 0;
}

/* The larger rows name the clamps outright. The other activations take turns, so that a new one adds no time. */
static const case_op *smooth_activation(size_t turn) {
    enum { CLAMPS = 2 }; /* which come first */
    return case_activation_at(CLAMPS + turn % (case_activation_count() - CLAMPS));
}

static bool small_row(size_t index, char text[CASE_TEXT]) {
    if (index < COUNT(small))
        return row(text, small[index], NULL);
    index -= COUNT(small);
    const size_t activations = case_activation_count();
    if (index < COUNT(small_activations) * activations)
        return row(text, small_activations[index / activations], case_activation_at(index % activations));
    index -= COUNT(small_activations) * activations;
    const size_t bias = index % COUNT(biases), measure = index / COUNT(biases) % COUNT(measures);
    const size_t rest = index / COUNT(biases) / COUNT(measures), geometry = rest / COUNT(input_norms);
    return geometry < COUNT(small_convolutions) &&
           fused_row(text, small_convolutions[geometry], input_norms[rest % COUNT(input_norms)], measures[measure],
                     biases[bias]);
}

static bool layer_row(size_t index, char text[CASE_TEXT]) {
    if (index < COUNT(layers))
        return row(text, layers[index], smooth_activation(index));
    index -= COUNT(layers);
    const size_t geometry = index / 5, way = index % 5;
    const char *pattern = way < 2   ? usual_fusions[way]
                          : way < 4 ? other_fusions[(2 * geometry + way) % COUNT(other_fusions)]
                                    : smooth_fusions[geometry % COUNT(smooth_fusions)];
    char fusion[CASE_TEXT];
    row(fusion, pattern, smooth_activation(geometry));
    return geometry < COUNT(layer_convolutions) && fused_row(text, layer_convolutions[geometry], fusion, "", "");
}

bool case_at(case_set set, size_t index, char text[CASE_TEXT]) {
    switch (set) {
    case CASES_SMALL: return small_row(index, text);
    case CASES_LAYERS: return layer_row(index, text);
    case CASES_LARGE: return index < COUNT(large) && row(text, large[index], smooth_activation(index));
    default: case_draw(set, index, text); return true;
    }
}
