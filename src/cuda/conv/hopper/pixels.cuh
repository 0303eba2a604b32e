/* Boxes of pixels of a batch of images, which TMA loads and stores. */
#ifndef FGI_CUDA_HOPPER_PIXELS_CUH
#define FGI_CUDA_HOPPER_PIXELS_CUH

#include "cuda/common/tma.cuh"

namespace fgi::halo {

/* Of a pixel, or else the sizes of a box */
struct Place {
    int line, image, column;
};

/* [images, lines, columns, channels], in swizzled boxes [lines, images, columns, channels] */
struct TmaPixels {
    CUtensorMap map;

    void describe(fgi_device *device, fg_dtype dtype, const void *data, cuuint64_t images, cuuint64_t lines,
                  cuuint64_t columns, cuuint64_t channels, Place box, int box_channels) {
        describe_array(device, map, data, {channels, columns, images, lines},
                       {2 * channels, 2 * channels * columns * lines, 2 * channels * columns},
                       {(cuuint32_t)box_channels, (cuuint32_t)box.column, (cuuint32_t)box.image, (cuuint32_t)box.line},
                       true, dtype == FG_F16 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16);
    }

#define FGI_PLACE "l"(&map), "r"(channel), "r"(at.column), "r"(at.image), "r"(at.line)
    FGI_DEVICE void fetch(uint32_t to, Place at, int channel, Barrier arrival) const {
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%5], "
                     "[%0, {%1, %2, %3, %4}], [%6];" ::FGI_PLACE,
                     "r"(to), "r"(arrival.address)
                     : "memory");
    }
    /* Starts to store as much of a box as lies in the array, or to add it there. */
    FGI_DEVICE void store(uint32_t from, Place at, int channel, bool adds) const {
#define FGI_STORE(how)                                                                                                 \
    asm volatile(how ".bulk_group [%0, {%1, %2, %3, %4}], [%5];\n\tcp.async.bulk.commit_group;" ::FGI_PLACE, "r"(from) \
                 : "memory")
        if (adds)
            FGI_STORE("cp.reduce.async.bulk.tensor.4d.global.shared::cta.add");
        else
            FGI_STORE("cp.async.bulk.tensor.4d.global.shared::cta");
#undef FGI_STORE
    }
#undef FGI_PLACE
};

/* Numbers the pixels of a box [lines, images, columns] */
struct BoxOrder {
    Divisor<int> columns, images;

    FGI_DEVICE Place operator()(Place corner, int index) const {
        const int column = columns.split(index), image = images.split(index);
        return {corner.line + index, corner.image + image, corner.column + column};
    }
};

} // namespace fgi::halo
#endif
