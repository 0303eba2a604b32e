/* Hopper's Tensor Memory Accelerator (TMA), which copies a box of a matrix to shared memory when one thread asks, and
 * the barriers that tell when it has come. In the PTX ISA, see "cp.async.bulk.tensor" and "mbarrier". */
#ifndef FGI_CUDA_TMA_CUH
#define FGI_CUDA_TMA_CUH

#include "launch.cuh"
#include <cuda.h>

namespace fgi {

/* An mbarrier in shared memory. It goes through numbered phases. One ends after a set number of arrivals, once the
 * bytes that those said to expect have come too. */
struct Barrier {
    uint32_t address;

    FGI_DEVICE Barrier operator[](int i) const { return {address + 8 * i}; }
    FGI_DEVICE void init(int arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;\n\tfence.proxy.async.shared::cta;" ::"r"(address),
                     "r"(arrivals)
                     : "memory");
    }
    FGI_DEVICE void arrive_as_warp() const {
        __syncwarp();
        if (threadIdx.x % 32 == 0)
            asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
    }
    FGI_DEVICE void arrive_if(bool wanted) const {
        asm volatile(
            "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(address),
            "r"(int(wanted))
            : "memory");
    }
    /* This is an arrival too. */
    FGI_DEVICE void expect_bytes(int bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
    }
    FGI_DEVICE bool has_ended(int phase) const {
        int ended;
        asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                     : "=r"(ended)
                     : "r"(address), "r"(phase & 1)
                     : "memory");
        return ended;
    }
    /* Waits until this phase has ended. Phase -1 has from the start. */
    FGI_DEVICE void await(int phase) const {
        asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                     "@!done bra again; }" ::"r"(address),
                     "r"(phase & 1)
                     : "memory");
    }
};

/* A stage is a buffer of a ring. The laps around the ring number the phases of that stage's barriers. */
template <int stages>
struct RingPosition {
    int stage = 0, lap = 0;
    FGI_DEVICE void advance() {
        lap += stage == stages - 1;
        stage = stage == stages - 1 ? 0 : stage + 1;
    }
};

/* The addresses and the size are multiples of 16. */
FGI_DEVICE void fetch_bytes(uint32_t to, const void *from, int bytes, Barrier arrival) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(arrival.address)
                 : "memory");
}

/* Of a 16-bit array. Its axes are given from the innermost of a box outwards, and all but the first have a pitch in
 * bytes. A box arrives dense, or else swizzled in rows of 64 or 128 bytes, which its first axis must fill. */
template <int rank>
void describe_array(fgi_device *device, CUtensorMap &map, const void *data, const cuuint64_t (&dims)[rank],
                    const cuuint64_t (&pitches)[rank - 1], const cuuint32_t (&box)[rank], bool swizzled,
                    CUtensorMapDataType type = CU_TENSOR_MAP_DATA_TYPE_UINT16) {
    decltype(cuTensorMapEncodeTiled) *encode = nullptr;
    if (fg_error(device->context) != FG_OK ||
        !FGI_CUDA_FIND(device, fgi_cuda_library("libcuda.so.1"), encode, cuTensorMapEncodeTiled))
        return;
    const cuuint32_t steps[] = {1, 1, 1, 1};
    const CUtensorMapSwizzle swizzle = !swizzled      ? CU_TENSOR_MAP_SWIZZLE_NONE
                                       : box[0] == 32 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                      : CU_TENSOR_MAP_SWIZZLE_128B;
    fgi_cuda_stream(device);
    const CUresult result =
        encode(&map, type, rank, (void *)data, dims, pitches, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
               CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    fgi_cuda_check(device, (cudaError_t)result, "describing a matrix");
}

/* A dense 16-bit matrix with rows of a multiple of 16 bytes, as a __grid_constant__ parameter. Outside it lie zeros. */
struct TmaMatrix {
    CUtensorMap map;

    /* A box arrives as a panel of a Tile if it is `swizzled`, and otherwise dense. */
    void describe(fgi_device *device, const void *data, int64_t rows, int64_t columns, int box_rows, int box_columns,
                  bool swizzled) {
        describe_array(device, map, data, {(cuuint64_t)columns, (cuuint64_t)rows}, {2 * (cuuint64_t)columns},
                       {(cuuint32_t)box_columns, (cuuint32_t)box_rows}, swizzled);
    }

    FGI_DEVICE void prefetch_descriptor() const { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }
    FGI_DEVICE void fetch(uint32_t to, int row, int column, Barrier arrival) const {
        asm volatile(
            "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], "
            "[%4];" ::"r"(to),
            "l"(&map), "r"(column), "r"(row), "r"(arrival.address)
            : "memory");
    }
};

/* The same for [images, pixels, columns], in swizzled boxes [rows, 64] of one image */
struct TmaImages {
    CUtensorMap map;

    void describe(fgi_device *device, const void *data, int64_t images, int64_t pixels, int64_t columns, int box_rows) {
        describe_array(device, map, data, {(cuuint64_t)columns, (cuuint64_t)pixels, (cuuint64_t)images},
                       {2 * (cuuint64_t)columns, 2 * (cuuint64_t)(pixels * columns)}, {64, (cuuint32_t)box_rows, 1},
                       true);
    }

    FGI_DEVICE void fetch(uint32_t to, int image, int pixel, int column, Barrier arrival) const {
        asm volatile(
            "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], "
            "[%5];" ::"r"(to),
            "l"(&map), "r"(column), "r"(pixel), "r"(image), "r"(arrival.address)
            : "memory");
    }
    /* Starts to store as much of a box as lies in the array. */
    FGI_DEVICE void store(uint32_t from, int image, int pixel, int column) const {
        asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
                     "r"(column), "r"(pixel), "r"(image), "r"(from)
                     : "memory");
    }
};

/* Ends a group of the thread's stores, and waits until the groups before it have left shared memory. */
FGI_DEVICE void commit_stores() {
    asm volatile("cp.async.bulk.commit_group;\n\tcp.async.bulk.wait_group.read 1;" ::: "memory");
}

/* Waits until all of the thread's stores are done. */
FGI_DEVICE void await_stores() {
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

} // namespace fgi
#endif
