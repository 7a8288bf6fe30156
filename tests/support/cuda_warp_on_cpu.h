// Warp-wide, bit and store intrinsics, for cuda_on_cpu.h.

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline int __float2int_rn(float x) { return x != x ? 0 : fmax(fmin(nearbyint(x), INT32_MAX), INT32_MIN); }
inline unsigned __ballot_sync(unsigned mask, int vote) {
  return emu::exchange(mask, vote, [=](auto lane) {
    unsigned votes = 0;
    for (unsigned i = 0; i < 32; ++i) votes |= unsigned(lane(i) != 0) << i;
    return votes & mask & __activemask();
  });
}
template <class T> void __stwb(T* to, T value) { *to = value; }
template <class T> void __stcs(T* to, T value) { *to = value; }
template <class T> T __ldcs(const T* from) { return *from; }

#define CUDART_INF double(INFINITY)

// The comparisons of kernels/pairs.py.
namespace emu {
template <class T> void max_nan(T& to, T a, T b) { to = a != a || (b == b && a >= b) ? a : b; }
inline void add_where_equal(float& low, float& high, unsigned labels, unsigned wanted, float a, float b) {
  half2 x = __builtin_bit_cast(half2, labels), y = __builtin_bit_cast(half2, wanted);
  if (x.x == y.x) low += a;
  if (x.y == y.y) high += b;
}
}  // namespace emu
template <class Pair> Pair __hmax2_nan(Pair a, Pair b) {
  return emu::max_nan(a.x, a.x, b.x), emu::max_nan(a.y, a.y, b.y), a;
}
template <class Pair> unsigned __hgt2_mask(Pair a, Pair b) { return (a.x > b.x ? 0xffffu : 0) | (a.y > b.y ? 0xffff0000u : 0); }
