// Warp-wide, bit and store intrinsics, for cuda_on_cpu.h.

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline unsigned __ballot_sync(unsigned mask, int vote) {
  return emu::exchange(mask, vote, [=](auto lane) {
    unsigned votes = 0;
    for (unsigned i = 0; i < 32; ++i) votes |= unsigned(lane(i) != 0) << i;
    return votes & mask & __activemask();
  });
}
template <class T> void __stwb(T* to, T value) { *to = value; }
