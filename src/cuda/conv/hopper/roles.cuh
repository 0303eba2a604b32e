/* For the warps that fetch tiles, or change them in shared memory, while others multiply. */
#ifndef FGI_CUDA_HOPPER_ROLES_CUH
#define FGI_CUDA_HOPPER_ROLES_CUH

#include "cuda/common/pack.cuh"

namespace fgi {

/* True in one lane of the warp, and always in the same. After a test of the lane's number instead, the compiler would
 * doubt that the warp comes together again, and wait after every product. */
FGI_DEVICE bool is_elected() {
    int elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, ~0; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

/* With no branch, so that the work on several rows overlaps. A load that is not wanted gives any bits. */
template <class T>
FGI_DEVICE Pack<T, 8> load_shared_if(bool wanted, uint32_t address) {
    uint4 words;
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %4, 0; @p ld.shared.v4.b32 {%0, %1, %2, %3}, [%5]; }"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(int(wanted)), "r"(address)
                 : "memory");
    return bit_cast<Pack<T, 8>>(words);
}

template <class T>
FGI_DEVICE void store_shared_if(bool wanted, uint32_t address, const Pack<T, 8> &pack) {
    const uint4 words = bit_cast<uint4>(pack);
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.shared.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(int(wanted)),
        "r"(address), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
        : "memory");
}

FGI_DEVICE void show_to_tma_and_products() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* A barrier of the whole block, which its warps reach in different branches */
FGI_DEVICE void sync_block() {
    asm volatile("barrier.sync 1, %0;" ::"r"(blockDim.x) : "memory");
}

} // namespace fgi
#endif
