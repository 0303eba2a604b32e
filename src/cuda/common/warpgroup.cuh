/* Tensor-core products of 16-bit tiles in shared memory, by warpgroups: four adjacent warps, 128 threads. Hopper has
 * one instruction for that, wgmma. From sm_80 on, each warp does its share with mma, from the same tiles into the same
 * registers. A product is
 *
 *     d [M = 64, N] += a [M, K] * b [K, N],   16 of K at a time; warp w has rows 16 w to 16 w + 15 of a and d
 *
 * Three layouts matter. The names are those of the PTX ISA, in its sections on "Warp Level Matrix Multiply-Accumulate
 * Instructions" (mma) and "Asynchronous Warpgroup Level Matrix Multiply-Accumulate Instructions" (wgmma).
 *
 * A Tile, in shared memory ("Shared Memory Matrix Layout", with the 128-byte swizzle), is cut into panels of 64
 * columns. A panel's rows are 128 bytes, or 8 packs of 8 values. Pack p of row r lies at place p ^ (r % 8) of that row,
 * so the same pack of 8 adjacent rows covers all the banks.
 *
 * A fragment, in a warp's registers ("Matrix Fragments for mma.m16n8k16"), is 16 x 16 of an operand. A lane has four
 * pairs of neighbours along K. With r = lane / 4 and k = lane % 4 * 2, they are
 *
 *                   K: k, k + 1    k + 8, k + 9
 *     M or N: r          .x            .z
 *             r + 8      .y            .w
 *
 * An Accumulator, in a warpgroup's registers ("Register Fragments"), is d in f32. It repeats the left half of that
 * picture for every 8 columns: pair 2 j lies in row r at column 8 j + k, and pair 2 j + 1 lies 8 rows below it. */
#ifndef FGI_CUDA_WARPGROUP_CUH
#define FGI_CUDA_WARPGROUP_CUH

#include "pack.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define FGI_WGMMA 1
#else
#define FGI_WGMMA 0
#endif
#if __CUDA_ARCH__ >= 800
#define FGI_MMA 1
#else
#define FGI_MMA 0
#endif
#if !FGI_WGMMA
#pragma nv_diag_suppress declared_but_not_referenced /* the kernels that this architecture cannot run are empty */
#endif

namespace fgi {

/* Hides where a value came from, so that it stays in a register and is not computed again for every tile. */
FGI_DEVICE int in_register(int value) {
    asm volatile("" : "+r"(value));
    return value;
}

/* Bits 4 to 6 of an address are a pack's place in its row, and bits 7 to 9 are the row % 8. */
FGI_DEVICE uint32_t swizzle(uint32_t address) {
    return address ^ (address >> 3 & 0x70);
}

/* A 16-bit matrix in shared memory. It starts at a multiple of 1,024 bytes. */
template <int rows, int columns>
struct Tile {
    static constexpr int bytes = rows * ceil_div(columns, 64) * 128;
    uint32_t base;

    static FGI_DEVICE uint32_t plain_offset(unsigned row, unsigned column) {
        return (column / 64 * rows + row) * 128 + column % 64 * 2;
    }
    static FGI_DEVICE uint32_t offset(unsigned row, unsigned column) { return swizzle(plain_offset(row, column)); }
    /* The address `down` rows below an offset, whose own row shares no bit with `down` */
    FGI_DEVICE uint32_t at(uint32_t offset, unsigned down = 0) const {
        return base + (offset ^ down % 8 * 16) + down * 128;
    }
    /* Products name their operands by the address before the swizzle. */
    FGI_DEVICE uint32_t corner(unsigned row, unsigned column) const { return base + plain_offset(row, column); }
};

template <class Value>
FGI_DEVICE Value load_shared(uint32_t address) {
    uint4 words;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(address)
                 : "memory");
    return bit_cast<Value>(words);
}

template <class Value>
FGI_DEVICE void store_shared(uint32_t address, const Value &value) {
    if constexpr (sizeof(Value) == 4) {
        asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(bit_cast<uint32_t>(value)) : "memory");
    } else if constexpr (sizeof(Value) == 8) {
        asm volatile("st.shared.b64 [%0], %1;" ::"r"(address), "l"(bit_cast<uint64_t>(value)) : "memory");
    } else {
        const uint4 words = bit_cast<uint4>(value);
        asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words.x), "r"(words.y),
                     "r"(words.z), "r"(words.w)
                     : "memory");
    }
}

/* What runs along a row of an operand's tile: K, over which the product sums, or else M (for a) or N (for b) */
enum Major { K_MAJOR, MN_MAJOR };

/* For the fragment at [first, first + 16) of M or N. ldmatrix loads it as four 8 x 8 matrices, .x to .w, and each lane
 * gives the address of one row of one of them. */
template <Major major>
FGI_DEVICE uint32_t fragment_address(uint32_t corner, int first) {
    const int lane = threadIdx.x % 32, row = lane % 8, mn = first + (lane & 8), k = lane / 16 * 8;
    return swizzle(major == K_MAJOR ? corner + (mn + row) * 128 + k * 2 : corner + (k + row) * 128 + mn * 2);
}

template <Major major>
FGI_DEVICE uint4 load_matrices(uint32_t address) {
    uint4 f;
    if constexpr (major == K_MAJOR)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(f.x), "=r"(f.y), "=r"(f.z), "=r"(f.w)
                     : "r"(address)
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(f.x), "=r"(f.y), "=r"(f.z), "=r"(f.w)
                     : "r"(address)
                     : "memory");
    return f;
}

template <Major major>
FGI_DEVICE uint4 load_fragment(uint32_t corner, int first) {
    return load_matrices<major>(fragment_address<major>(corner, first));
}

/* The inverse of load_matrices<MN_MAJOR> */
FGI_DEVICE void store_transposed(uint32_t address, uint4 fragment) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                 "r"(fragment.x), "r"(fragment.y), "r"(fragment.z), "r"(fragment.w)
                 : "memory");
}

/* A thread's part of d [64, N]. Values 2i and 2i + 1 of a thread are neighbours, at row(i) and column(i). */
template <int N>
struct Accumulator {
    static constexpr int pairs = N / 4;
    float values[N / 2];

    static FGI_DEVICE int row(int pair) { return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + pair % 2 * 8; }
    static FGI_DEVICE int column(int pair) { return pair / 2 * 8 + threadIdx.x % 4 * 2; }
    FGI_DEVICE Pack<float, 2> pair(int i) const { return {values[2 * i], values[2 * i + 1]}; }
};

/* Keeps the compiler from moving a use of the values across the start or the end of the products. */
template <int N, int count>
FGI_DEVICE void fence_registers(Accumulator<N> (&all)[count]) {
#pragma unroll
    for (Accumulator<N> &sums : all)
#pragma unroll
        for (float &value : sums.values)
            asm volatile("" : "+f"(value)::"memory");
}

/* An operand of wgmma in a freer layout than a Tile's. Its rows are of 64 or 128 bytes, and the swizzle follows from
 * each row's own address. So an operand may start at any row, and its groups of 8 rows may lie any rows apart. */
struct Operand {
    uint32_t corner;
    int row_bytes, group_step, panel_step; /* the steps are in bytes */

    /* wgmma's "Matrix Descriptor Format", in units of 16 bytes: the address in bits 0 to 13, the step between panels
     * from bit 16, that between groups from bit 32, and the swizzle from bit 62. */
    FGI_DEVICE uint64_t descriptor(int offset) const {
        const uint32_t low = corner / 16 + offset / 16u + panel_step / 16u * 0x10000;
        const uint32_t high = group_step / 16u + (row_bytes == 128 ? 1u << 30 : 2u << 30);
        return (uint64_t)high << 32 | low;
    }
};

/* The order of calls: write tiles, sync_tiles, multiply, await. */
template <class T, bool hopper>
struct Warpgroup {
    /* Whether the architecture being compiled has a use for a kernel of this kind */
    static constexpr bool is_usable = hopper ? FGI_WGMMA : FGI_MMA;

    /* A barrier of the block, after which products see what its threads wrote. */
    static FGI_DEVICE void sync_tiles() {
        if constexpr (hopper)
            asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        __syncthreads();
    }

    /* Starts sums += a [64, depth] * b [depth, N], for operands at these corners, each within one panel. */
    template <Major a_major, Major b_major, int depth, int N>
    static FGI_DEVICE void multiply(Accumulator<N> &sums, uint32_t a, uint32_t b) {
        constexpr int a_step = a_major == K_MAJOR ? 2 : 128, b_step = b_major == K_MAJOR ? 2 : 128;
        if constexpr (hopper)
            asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
        for (int k = 0; k < depth; k += 16)
            if constexpr (hopper)
                multiply_tiles<a_major, b_major, N>(sums.values, descriptor(a, k * a_step), descriptor(b, k * b_step));
            else
                multiply_by_warp<a_major, b_major, N>(sums.values, a + k * a_step, b + k * b_step);
        if constexpr (hopper)
            asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    }

    /* The same for an a in the freer layout, if both are K_MAJOR */
    template <int depth, int N>
    static FGI_DEVICE void multiply(Accumulator<N> &sums, Operand a, uint32_t b) {
        static_assert(hopper);
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
        for (int k = 0; k < depth; k += 16)
            multiply_tiles<K_MAJOR, K_MAJOR, N>(sums.values, a.descriptor(k * 2), descriptor(b, k * 2));
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    }

    /* Starts sums[i] += a [64, 16] * b [16, 64] for panels of b that lie `b_step` apart, with a in registers. */
    template <Major b_major, int panels>
    static FGI_DEVICE void multiply(Accumulator<64> (&sums)[panels], uint4 a, uint32_t b, int b_step) {
        static_assert(hopper);
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
        for (int i = 0; i < panels; i++)
            multiply_registers<b_major, 64>(sums[i].values, a, descriptor(b, i * b_step));
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    }

    /* Starts sums[i] += a[i] [64, 16] * b [16, 128], with a in registers. b is MN_MAJOR, and its
     * two panels lie `b_step` apart. */
    static FGI_DEVICE void multiply(Accumulator<128> (&sums)[2], const uint4 (&a)[2], uint32_t b, int b_step) {
        static_assert(hopper);
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
        for (int i = 0; i < 2; i++)
            multiply_registers<MN_MAJOR, 128>(sums[i].values, a[i], descriptor(b, 0, b_step));
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    }

    /* Starts sums += a [64, depth] * b [depth, 192], both MN_MAJOR. The three panels of b lie `b_step` apart, and may
     * overlap. */
    template <int depth>
    static FGI_DEVICE void multiply(Accumulator<192> &sums, uint32_t a, uint32_t b, int b_step) {
        static_assert(hopper);
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
        for (int k = 0; k < depth; k += 16)
            multiply_tiles<MN_MAJOR, MN_MAJOR, 192>(sums.values, descriptor(a, k * 128),
                                                    descriptor(b, k * 128, b_step));
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    }

    /* Starts sums += a [64, depth] * b [depth, N] in the first N columns, for a b that is K_MAJOR. */
    template <Major a_major, int depth, int N>
    static FGI_DEVICE void multiply(Accumulator<256> &sums, Operand a, Operand b) {
        static_assert(hopper);
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
        for (int k = 0; k < depth; k += 16)
            multiply_columns<a_major, N>(sums.values, a.descriptor(a_major == K_MAJOR ? k * 2 : k * a.row_bytes),
                                         b.descriptor(k * 2));
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    }

    /* Waits for all but the warp's latest `pending` calls of multiply. */
    template <int pending = 0>
    static FGI_DEVICE void await() {
        if constexpr (hopper)
            asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
    }

  private:
    /* wgmma's "Matrix Descriptor Format", in units of 16 bytes: the address in bits 0 to 13, the step between panels
     * from bit 16, the 1,024 bytes between groups of 8 rows from bit 32, and the 128-byte swizzle in bit 62. */
    static FGI_DEVICE uint64_t descriptor(uint32_t corner, int offset, int panel_step = 16) {
        return 0x4000004000000000 | (corner / 16 + offset / 16 + panel_step / 16 * 0x10000);
    }

    // clang-format off
#define FGI_SUMS_8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                      "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define FGI_SUMS_16(i) FGI_SUMS_8(i), FGI_SUMS_8(i + 8)
#define FGI_SUMS_32 FGI_SUMS_16(0), FGI_SUMS_16(16)
#define FGI_FIRST_8 "{%0, %1, %2, %3, %4, %5, %6, %7"
#define FGI_FIRST_16 FGI_FIRST_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define FGI_FIRST_32 FGI_FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FGI_SUMS_64 FGI_SUMS_32, FGI_SUMS_16(32), FGI_SUMS_16(48)
#define FGI_FIRST_64 FGI_FIRST_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
                     ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FGI_SUMS_96 FGI_SUMS_64, FGI_SUMS_16(64), FGI_SUMS_16(80)
#define FGI_FIRST_96 FGI_FIRST_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
                     ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define FGI_SUMS_128 FGI_SUMS_96, FGI_SUMS_16(96), FGI_SUMS_16(112)
#define FGI_FIRST_104 FGI_FIRST_96 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define FGI_FIRST_108 FGI_FIRST_104 ", %104, %105, %106, %107"
#define FGI_FIRST_112 FGI_FIRST_108 ", %108, %109, %110, %111"
#define FGI_FIRST_128 FGI_FIRST_112 ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124" \
                      ", %125, %126, %127"
#define FGI_TYPED_ASM(before, ...) \
    if constexpr (std::is_same_v<T, f16>) asm volatile(before ".f16.f16" __VA_ARGS__); \
    else asm volatile(before ".bf16.bf16" __VA_ARGS__)
#define FGI_WGMMA_OF(n, ...) FGI_TYPED_ASM("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32", " " __VA_ARGS__)
#define FGI_FRAGMENT "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"(int(b_major))
#define FGI_TILES "l"(a), "l"(b), "n"(int(a_major)), "n"(int(b_major))

    template <Major a_major, Major b_major, int N>
    static FGI_DEVICE void multiply_tiles(float *d, uint64_t a, uint64_t b) {
        if constexpr (N == 16) {
            FGI_WGMMA_OF(16, FGI_FIRST_8 "}, %8, %9, 1, 1, 1, %10, %11;" : FGI_SUMS_8(0) : FGI_TILES);
        } else if constexpr (N == 32) {
            FGI_WGMMA_OF(32, FGI_FIRST_16 "}, %16, %17, 1, 1, 1, %18, %19;" : FGI_SUMS_16(0) : FGI_TILES);
        } else if constexpr (N == 192) {
            FGI_WGMMA_OF(192, FGI_FIRST_96 "}, %96, %97, 1, 1, 1, %98, %99;" : FGI_SUMS_96 : FGI_TILES);
        } else {
            static_assert(N == 64);
            FGI_WGMMA_OF(64, FGI_FIRST_32 "}, %32, %33, 1, 1, 1, %34, %35;" : FGI_SUMS_32 : FGI_TILES);
        }
    }

    template <Major a_major, int N>
    static FGI_DEVICE void multiply_columns(float *d, uint64_t a, uint64_t b) {
        constexpr Major b_major = K_MAJOR;
#define FGI_COLUMNS(n, first) \
        if constexpr (N == n) { FGI_WGMMA_OF(n, first "}, %128, %129, 1, 1, 1, %130, %131;" : FGI_SUMS_128 : FGI_TILES); }
        FGI_COLUMNS(128, FGI_FIRST_64)
        else FGI_COLUMNS(208, FGI_FIRST_104)
        else FGI_COLUMNS(216, FGI_FIRST_108)
        else FGI_COLUMNS(224, FGI_FIRST_112)
        else FGI_COLUMNS(256, FGI_FIRST_128)
        else static_assert(N < 0);
    }

    template <Major b_major, int N>
    static FGI_DEVICE void multiply_registers(float *d, uint4 a, uint64_t b) {
        if constexpr (N == 64) {
            FGI_WGMMA_OF(64, FGI_FIRST_32 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, %37;" : FGI_SUMS_32 : FGI_FRAGMENT);
        } else {
            static_assert(N == 128);
            FGI_WGMMA_OF(128, FGI_FIRST_64 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, %69;" : FGI_SUMS_64 : FGI_FRAGMENT);
        }
    }

  public:
    /* One warp's d [16, 8] += a [16, 16] * b [16, 8] */
    static FGI_DEVICE void mma(float *d, uint4 a, uint32_t b_near, uint32_t b_far) {
        FGI_TYPED_ASM("mma.sync.aligned.m16n8k16.row.col.f32",
                      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_near), "r"(b_far));
    }
    // clang-format on

  private:
    template <Major a_major, Major b_major, int N>
    static FGI_DEVICE void multiply_by_warp(float *d, uint32_t a_corner, uint32_t b_corner) {
        const uint4 a = load_fragment<a_major>(a_corner, threadIdx.x / 32 % 4 * 16);
#pragma unroll
        for (int n = 0; n < N; n += 16) {
            const uint4 b = load_fragment<b_major>(b_corner, n);
            mma(d + n / 2, a, b.x, b.z);
            mma(d + n / 2 + 4, a, b.y, b.w);
        }
    }
};

} // namespace fgi
#endif
