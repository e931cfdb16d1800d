// Instructions that touch only registers.
#include <algorithm>
#include <cmath>
#include <limits>

#include "machine.h"

using std::string;

namespace {

template <class F, class D, class... A, size_t... I>
inline void apply(Warp& w, Instruction& in, u32 mask, std::index_sequence<I...>) {
  alignas(32) u32 low[32], high[32];
  const int o[] = {in.o[I + 1]...};
  for (int l = 0; l < 32; l++) {
    D d = F{}(w.get<A>(o[I], l)...);
    if constexpr (sizeof(D) == 8) {
      low[l] = std::bit_cast<u64>(d);
      high[l] = std::bit_cast<u64>(d) >> 32;
    } else if constexpr (sizeof(D) == 4) {
      low[l] = std::bit_cast<u32>(d);
    } else {
      low[l] = d;
    }
  }
  store(w, in.o[0], low, mask);
  if constexpr (sizeof(D) == 8) store(w, in.o[0] + 1, high, mask);
}

struct Decoder {
  Statement& s;
  Instruction& in;
  const string& op = s.words[0];

  // The instruction computes a D from operands of types A, lane by lane.
  template <class D, class... A, class F>
  bool is(F) {
    if (s.operands.size() != 1 + sizeof...(A)) return false;
    for (size_t i = 0; i <= sizeof...(A); i++) {
      if (s.operands[i].size() != 1) return false;
      in.o[i] = s.at(i);
    }
    in.run = [](Warp& w, Instruction& in, u32 mask) {
      apply<F, D, A...>(w, in, mask, std::index_sequence_for<A...>{});
    };
    return true;
  }

  template <class T, class Read>
  bool compare(Read) {
    const string& how = s.words[1];
#define CASE(name, test)               \
  if (how == name)                     \
  return is<u32, T, T>([](T x, T y) {  \
    auto a = Read{}(x), b = Read{}(y); \
    return u32(test);                  \
  })
    CASE("eq", a == b);
    CASE("ne", a < b || a > b);
    CASE("lt", a < b);
    CASE("le", a <= b);
    CASE("gt", a > b);
    CASE("ge", a >= b);
    if constexpr (std::is_floating_point_v<decltype(Read{}(T()))>) {
      CASE("equ", !(a < b || a > b));
      CASE("neu", a != b);
      CASE("ltu", !(a >= b));
      CASE("leu", !(a > b));
      CASE("gtu", !(a <= b));
      CASE("geu", !(a < b));
      CASE("num", a == a && b == b);
      CASE("nan", a != a || b != b);
    }
#undef CASE
    return false;
  }

  template <class T>
  bool integer() {
    using U = std::make_unsigned_t<T>;
    static constexpr bool sign = std::is_signed_v<T>;
    static constexpr u32 bits = 8 * sizeof(T);
    using Wide = std::conditional_t<
        bits == 16, std::conditional_t<sign, s32, u32>,
        std::conditional_t<bits == 32, std::conditional_t<sign, s64, u64>,
                           std::conditional_t<sign, __int128, unsigned __int128>>>;
    if (s.has("sat") || s.has("cc") || s.has("relu")) return false;
    if (op == "setp") return compare<T>([](T a) { return a; });
    if (op == "add") return is<T, T, T>([](T a, T b) { return a + b; });
    if (op == "sub") return is<T, T, T>([](T a, T b) { return a - b; });
    if (op == "mul" && s.has("lo")) return is<T, T, T>([](T a, T b) { return a * b; });
    if (op == "mul" && s.has("hi"))
      return is<T, T, T>([](T a, T b) { return Wide(a) * b >> bits; });
    if (op == "mad" && s.has("lo")) return is<T, T, T, T>([](T a, T b, T c) { return a * b + c; });
    if constexpr (bits < 64) {
      if (op == "mul" && s.has("wide")) return is<Wide, T, T>([](T a, T b) { return Wide(a) * b; });
      if (op == "mad" && s.has("wide"))
        return is<Wide, T, T, Wide>([](T a, T b, Wide c) { return Wide(a) * b + c; });
    }
    if (op == "div") {
      return is<T, T, T>([](T a, T b) {
        return b == 0 ? T(-1) : sign && b == T(-1) ? T(-a) : T(a / b);
      });
    }
    if (op == "rem") {
      return is<T, T, T>([](T a, T b) {
        return b == 0 ? T(-1) : sign && b == T(-1) ? T(0) : T(a % b);
      });
    }
    if (op == "min") return is<T, T, T>([](T a, T b) { return a < b ? a : b; });
    if (op == "max") return is<T, T, T>([](T a, T b) { return a > b ? a : b; });
    if (op == "neg") return is<T, T>([](T a) { return -a; });
    if (op == "abs") return is<T, T>([](T a) { return a < 0 ? -a : a; });
    if (op == "shr")
      return is<T, T, u32>([](T a, u32 n) { return n < bits ? T(a >> n) : T(a < 0 ? -1 : 0); });
    if (op == "bfe") {
      return is<T, T, u32, u32>([](T a, u32 at, u32 length) {
        at &= 255;
        length = std::min(length & 255, bits - std::min(at, bits));
        return length ? T(T(U(a) << (bits - at - length)) >> (bits - length)) : T(0);
      });
    }
    if constexpr (!sign) {
      if (op == "and") return is<T, T, T>([](T a, T b) { return a & b; });
      if (op == "or") return is<T, T, T>([](T a, T b) { return a | b; });
      if (op == "xor") return is<T, T, T>([](T a, T b) { return a ^ b; });
      if (op == "not") return is<T, T>([](T a) { return ~a; });
      if (op == "shl") return is<T, T, u32>([](T a, u32 n) { return n < bits ? T(a << n) : T(0); });
      if (op == "popc") return is<u32, T>([](T a) { return std::popcount(a); });
      if (op == "clz") return is<u32, T>([](T a) { return std::countl_zero(a); });
      if (op == "bfi") {
        return is<T, T, T, u32, u32>([](T a, T b, u32 at, u32 length) {
          T field = at >= bits ? 0 : (length >= bits ? T(-1) : T((T(1) << length) - 1)) << at;
          return (b & ~field) | (a << at % bits & field);
        });
      }
    }
    if constexpr (bits == 32 && !sign) {
      if (op == "prmt" && s.words.size() == 2) {
        return is<u32, u32, u32, u32>([](u32 a, u32 b, u32 c) {
          u32 d = 0;
          for (int i = 0; i < 4; i++) {
            u32 pick = c >> 4 * i, byte = (pick & 4 ? b : a) >> 8 * (pick & 3) & 255;
            d |= (pick & 8 ? (byte >> 7) * 255 : byte) << 8 * i;
          }
          return d;
        });
      }
      if (op == "lop3") {
        return is<u32, u32, u32, u32, u32>([](u32 a, u32 b, u32 c, u32 table) {
          u32 d = 0;
          for (int i = 0; i < 8; i++)
            d |= -(table >> i & 1) & (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
          return d;
        });
      }
#define FUNNEL(side, mode, amount, result)                \
  if (op == "shf" && s.has(side) && s.has(mode))          \
  return is<u32, u32, u32, u32>([](u32 a, u32 b, u32 c) { \
    u64 both = u64(b) << 32 | a;                          \
    u32 n = amount;                                       \
    return result;                                        \
  })
      FUNNEL("l", "wrap", c & 31, both << n >> 32);
      FUNNEL("r", "wrap", c & 31, both >> n);
      FUNNEL("l", "clamp", std::min(c, 32u), both << n >> 32);
      FUNNEL("r", "clamp", std::min(c, 32u), both >> n);
    }
    return false;
  }

  template <class T>
  bool packed() {
#define CASE(name, result)                                 \
  if (op == name && !s.has("relu"))                        \
  return is<u32, u32, u32>([](u32 x, u32 y) {              \
    auto half = [](T a, T b) { return u32(u16(result)); }; \
    return half(x, y) | half(x >> 16, y >> 16) << 16;      \
  })
    CASE("add", a + b);
    CASE("min", a < b ? a : b);
    CASE("max", a > b ? a : b);
#undef CASE
    return false;
  }

  // How each float type lies in a register. Halves are computed in float32 and rounded once.
  template <class T>
  struct Native {
    using Bits = T;

    static T read(T a) { return a; }

    template <class F, class... A>
    static T map(A... a) {
      return F{}(a...);
    }
  };

  template <float (*from)(u32), u32 (*to)(float), bool pair>
  struct Half {
    using Bits = u32;

    static float read(u32 a) { return from(a); }

    template <class F, class... A>
    static u32 map(A... a) {
      return to(F{}(from(a)...)) | (pair ? to(F{}(from(a >> 16)...)) << 16 : 0);
    }
  };

  struct Pair {
    using Bits = u64;

    static float read(u64 a) { return std::bit_cast<float>(u32(a)); }

    template <class F, class... A>
    static u64 map(A... a) {
      return std::bit_cast<u32>(float(F{}(read(a)...))) |
             u64(std::bit_cast<u32>(float(F{}(read(a >> 32)...)))) << 32;
    }
  };

  template <class P, int N, class F>
  bool floats(F) {
    using T = P::Bits;
    auto lifted = [](auto... a) { return P::template map<F>(a...); };
    if constexpr (N == 1)
      return is<T, T>(lifted);
    else if constexpr (N == 2)
      return is<T, T, T>(lifted);
    else
      return is<T, T, T, T>(lifted);
  }

  static float fast_exp2(float x) {  // within 2 ulp, as the hardware's is, and with no subnormals
    float c = x < -127 ? -127 : x > 128 ? 128 : x, n = std::nearbyint(c), f = c - n;
    float p =
        1 + f * (0.6931471806f +
                 f * (0.2402265070f +
                      f * (0.0555041087f +
                           f * (0.0096181291f +
                                f * (0.0013333558f + f * (0.0001540353f + f * 0.0000152527f))))));
    float y = std::bit_cast<float>(std::bit_cast<u32>(p) + (u32(s32(n)) << 23));
    return x != x ? x : x < -126 ? 0 : x >= 128 ? INFINITY : y;
  }

  // From sm_100 on: the last operand and the result are float32, and the others are halves.
  template <float (*from)(u32)>
  bool mixed() {
    if (s.has("sat") || s.has("rz") || s.has("rm") || s.has("rp")) return false;
    if (op == "add") return is<float, u32, float>([](u32 a, float c) { return from(a) + c; });
    if (op == "sub") return is<float, u32, float>([](u32 a, float c) { return from(a) - c; });
    return op == "fma" && is<float, u32, u32, float>(
                              [](u32 a, u32 b, float c) { return std::fma(from(a), from(b), c); });
  }

  template <class P>
  bool real() {
    if (s.has("sat") || s.has("relu") || s.has("rz") || s.has("rp") || s.has("xorsign"))
      return false;
    if (op == "setp") return compare<typename P::Bits>([](P::Bits a) { return P::read(a); });
    if (op == "fma" && s.has("rm")) {
      return floats<P, 3>([](auto a, auto b, auto c) {
        long double exact = (long double)a * b + c;
        decltype(a) near = exact;
        return near > exact ? std::nextafter(near, decltype(a)(-INFINITY)) : near;
      });
    }
    if (s.has("rm")) return false;
    if (op == "add") return floats<P, 2>([](auto a, auto b) { return a + b; });
    if (op == "sub") return floats<P, 2>([](auto a, auto b) { return a - b; });
    if (op == "mul") return floats<P, 2>([](auto a, auto b) { return a * b; });
    if (op == "div") return floats<P, 2>([](auto a, auto b) { return a / b; });
    if (op == "fma") return floats<P, 3>([](auto a, auto b, auto c) { return std::fma(a, b, c); });
    if (s.operands.size() == 4 && !s.has("NaN") && !s.has("abs")) {
      if (op == "min")
        return floats<P, 3>([](auto a, auto b, auto c) { return std::fmin(std::fmin(a, b), c); });
      if (op == "max")
        return floats<P, 3>([](auto a, auto b, auto c) { return std::fmax(std::fmax(a, b), c); });
    }
    if (op == "min" && s.has("NaN"))
      return floats<P, 2>([](auto a, auto b) { return a < b || a != a ? a : b; });
    if (op == "max" && s.has("NaN"))
      return floats<P, 2>([](auto a, auto b) { return a > b || a != a ? a : b; });
    if (op == "min") return floats<P, 2>([](auto a, auto b) { return a < b || b != b ? a : b; });
    if (op == "max") return floats<P, 2>([](auto a, auto b) { return a > b || b != b ? a : b; });
    if (op == "copysign") return floats<P, 2>([](auto a, auto b) { return std::copysign(b, a); });
    if (op == "neg") return floats<P, 1>([](auto a) { return -a; });
    if (op == "abs") return floats<P, 1>([](auto a) { return std::fabs(a); });
    if (op == "rcp") return floats<P, 1>([](auto a) { return 1 / a; });
    if (op == "sqrt") return floats<P, 1>([](auto a) { return std::sqrt(a); });
    if (op == "rsqrt") return floats<P, 1>([](auto a) { return 1 / std::sqrt(a); });
    if (op == "ex2") return floats<P, 1>([](auto a) { return fast_exp2(a); });
    if (op == "lg2") return floats<P, 1>([](auto a) { return std::log2(a); });
    if (op == "tanh") return floats<P, 1>([](auto a) { return std::tanh(a); });
    if (op == "sin") return floats<P, 1>([](auto a) { return std::sin(a); });
    if (op == "cos") return floats<P, 1>([](auto a) { return std::cos(a); });
    return false;
  }

  template <class F>
  bool with_integer(const string& t, F f) {
    if (t == "s8") return f(s8());
    if (t == "s16") return f(s16());
    if (t == "s32") return f(s32());
    if (t == "s64") return f(s64());
    if (t == "u8") return f(u8());
    if (t == "u16") return f(u16());
    if (t == "u32") return f(u32());
    if (t == "u64") return f(u64());
    return false;
  }

  template <class D, class A, class Read, class Write>
  bool rounding(Read, Write) {
#define CASE(name, round) \
  if (s.has(name)) return is<D, A>([](A a) { return Write{}(std::round(Read{}(a))); })
    CASE("rni", nearbyint);
    CASE("rzi", trunc);
    CASE("rmi", floor);
    CASE("rpi", ceil);
#undef CASE
    return is<D, A>([](A a) { return Write{}(Read{}(a)); });
  }

  template <class A, class Read>
  bool convert_real(const string& to, Read read) {
    if (s.has("sat") && to == "f32") {
      return is<float, A>([](A a) {
        float x = Read{}(a);
        return x > 0 ? std::min(x, 1.f) : 0.f;
      });
    }
    if (to == "f32") return rounding<float, A>(read, [](auto x) { return x; });
    if (to == "f64") return rounding<double, A>(read, [](auto x) { return x; });
    if (to == "f16") return rounding<u32, A>(read, [](auto x) { return to_f16(x); });
    if (to == "bf16") return rounding<u32, A>(read, [](auto x) { return to_bf16(x); });
    return with_integer(to, [&]<class D>(D) {
      return rounding<D, A>(read, [](auto x) {
        using L = std::numeric_limits<D>;
        return x != x ? D(0) : x <= L::min() ? L::min() : x >= L::max() ? L::max() : D(x);
      });
    });
  }

  bool convert() {
    std::vector<string> types;
    for (auto& word : s.words)
      if (isdigit(word.back())) types.push_back(word);
    const string &to = types.at(0), &from = types.at(1);
    if (s.has("relu") || s.has("satfinite") || s.has("rm") || s.has("rp") ||
        (s.has("sat") && to != "f32")) {
      return false;
    }
    if (s.has("rz"))
      return to == "bf16" && from == "f32" && is<u32, u32>([](u32 a) { return a >> 16; });
    if (to == "tf32") {
      return s.has("rna")
                 ? is<u32, u32>(
                       [](u32 a) { return (a << 1 >> 24 == 255 ? a : a + 0x1000) & ~0x1fffu; })
                 : is<u32, u32>([](u32 a) {
                     return (a << 1 >> 24 == 255 ? a : a + 0xfff + (a >> 13 & 1)) & ~0x1fffu;
                   });
    }
    if (to == "bf16x2")
      return is<u32, float, float>([](float a, float b) { return to_bf16(a) << 16 | to_bf16(b); });
    if (to == "f16x2")
      return is<u32, float, float>([](float a, float b) { return to_f16(a) << 16 | to_f16(b); });
    if (from == "f32") return convert_real<float>(to, [](float a) { return a; });
    if (from == "f64") return convert_real<double>(to, [](double a) { return a; });
    if (from == "f16") return convert_real<u32>(to, [](u32 a) { return from_f16(a); });
    if (from == "bf16") return convert_real<u32>(to, [](u32 a) { return from_bf16(a); });
    return with_integer(from, [&]<class A>(A) {
      if (to == "f32") return is<float, A>([](A a) { return a; });
      if (to == "f64") return is<double, A>([](A a) { return a; });
      if (to == "f16") return is<u32, A>([](A a) { return to_f16(a); });
      if (to == "bf16") return is<u32, A>([](A a) { return to_bf16(a); });
      return with_integer(to, [&]<class D>(D) {
        if (s.is_wide(s.operands[0][0])) return is<u64, A>([](A a) { return D(a); });
        return is<D, A>([](A a) { return a; });
      });
    });
  }

  bool move(int bits) {
    bool packs = s.operands[1].size() > 1;
    if (!packs && s.operands[0].size() == 1) {
      return bits == 64 ? is<u64, u64>([](u64 a) { return a; })
                        : is<u32, u32>([](u32 a) { return a; });
    }
    for (auto& name : s.operands[packs]) in.list.push_back(s.slot(name));
    in.o[0] = s.at(!packs);
    in.a = bits / in.list.size();
    if (packs) {
      in.run = [](Warp& w, Instruction& in, u32 mask) {
        alignas(32) u32 out[2][32] = {};
        u32 at = 0, field = ~0u >> (32 - in.a);
        for (int part : in.list) {
          for (int l = 0; l < 32; l++) out[at / 32][l] |= (w.r[part].lane[l] & field) << at % 32;
          at += in.a;
        }
        for (u32 half = 0; half * 32 < at; half++) store(w, in.o[0] + half, out[half], mask);
      };
    } else {
      in.run = [](Warp& w, Instruction& in, u32 mask) {
        u32 at = 0, field = ~0u >> (32 - in.a);
        for (int part : in.list) {
          alignas(32) u32 out[32];
          for (int l = 0; l < 32; l++) out[l] = w.r[in.o[0] + at / 32].lane[l] >> at % 32 & field;
          store(w, part, out, mask);
          at += in.a;
        }
      };
    }
    return true;
  }

  bool across_lanes() {
    in.flow = Flow::collective;
    for (size_t i = 0; i < s.operands.size() && i < 4; i++) in.o[i] = s.at(i);
    in.o[4] = s.operands[0].size() > 1 ? s.slot(s.operands[0][1]) : int(SINK);
    if (op == "shfl") {
      in.a = s.has("bfly") ? 0 : s.has("idx") ? 1 : s.has("up") ? 2 : 3;
      in.run = [](Warp& w, Instruction& in, u32 mask) {
        alignas(32) u32 out[32], inside[32];
        for (int l = 0; l < 32; l++) {
          int b = w.r[in.o[2]].lane[l] & 31, c = w.r[in.o[3]].lane[l], segment = c >> 8 & 31,
              limit = (l & segment) | (c & 31 & ~segment);
          int j = in.a == 0   ? l ^ b
                  : in.a == 1 ? (l & segment) | (b & ~segment)
                  : in.a == 2 ? l - b
                              : l + b;
          inside[l] = in.a == 2 ? j >= limit : j <= limit;
          out[l] = w.r[in.o[1]].lane[inside[l] ? j : l];
        }
        store(w, in.o[0], out, mask);
        store(w, in.o[4], inside, mask);
      };
    } else if (op == "vote") {
      in.a = s.has("ballot") ? 0 : s.has("any") ? 1 : 2;
      in.run = [](Warp& w, Instruction& in, u32 mask) {
        u32 votes = 0;
        EACH_LANE (l, mask) {
          votes |= (w.r[in.o[1]].lane[l] & 1) << l;
        }
        EACH_LANE (l, mask) {
          w.r[in.o[0]].lane[l] = in.a == 0 ? votes : in.a == 1 ? votes != 0 : votes == mask;
        }
      };
      return !s.has("uni");
    } else if (op == "elect") {
      in.run = [](Warp& w, Instruction& in, u32 mask) {
        EACH_LANE (l, mask) {
          w.r[in.o[4]].lane[l] = l == u32(__builtin_ctz(mask));
        }
      };
    } else {
      const char* names[] = {"add", "min", "max", "and", "or", "xor"};
      in.a = std::find(names, names + 6, s.words[2]) - names;
      in.b = s.has("s32");
      if (in.a == 6 || s.has("f32")) return false;
      in.run = [](Warp& w, Instruction& in, u32 mask) {
        alignas(32) u32 out[32];
        EACH_LANE (l, mask) {
          s64 total = 0;
          bool first = true;
          EACH_LANE (j, mask & w.r[in.o[2]].lane[l]) {
            s64 x = in.b ? s64(w.get<s32>(in.o[1], j)) : s64(w.get<u32>(in.o[1], j));
            s64 results[] = {total + x, std::min(total, x), std::max(total, x),
                             total & x, total | x,          total ^ x};
            total = first ? x : results[in.a];
            first = false;
          }
          out[l] = total;
        }
        store(w, in.o[0], out, mask);
      };
    }
    return true;
  }

  bool decode() {
    const string& t = s.words.back();
    int bits =
        t == "pred" ? 1 : atoi(t.c_str() + std::min(t.find_first_of("0123456789"), t.size()));
    if (op == "shfl" || op == "redux" || op == "vote" || op == "elect") return across_lanes();
    if (op == "cvt") return convert();
    if (t == "pred") {
      if (op == "mov") return is<u32, u32>([](u32 a) { return a != 0; });
      return op == "not" ? is<u32, u32>([](u32 a) { return !a; }) : integer<u32>();
    }
    if (op == "mov" || (op == "cvta" && (s.has("global") || s.has("local")))) return move(bits);
    if (op == "selp") {
      return bits == 64 ? is<u64, u64, u64, u32>([](u64 a, u64 b, u32 p) { return p ? a : b; })
                        : is<u32, u32, u32, u32>([](u32 a, u32 b, u32 p) { return p ? a : b; });
    }
    if (op == "setp" && t.ends_with("x2")) {  // two results: each half is compared alone
      static std::vector<std::pair<Instruction, int>> halves;
      auto results = s.operands[0];
      s.words.back().resize(t.size() - 2);
      s.operands[0].pop_back();
      if (results.size() != 2 || !decode()) return false;
      in.a = halves.size();
      halves.emplace_back(in, s.slot(results[1]));
      in.run = [](Warp& w, Instruction& in, u32 mask) {
        auto& [low, second] = halves[in.a];
        low.run(w, low, mask);
        for (int i = 0; i < 2; i++)
          for (int l = 0; l < 32; l++) w.r[SINK + i].lane[l] = w.r[in.o[1 + i]].lane[l] >> 16;
        Instruction high;
        high.o[0] = second;
        high.o[1] = SINK;
        high.o[2] = SINK + 1;
        low.run(w, high, mask);
      };
      return true;
    }
    if (t == "f32") return real<Native<float>>();
    if (s.has("f32")) return t == "f16" ? mixed<from_f16>() : t == "bf16" && mixed<from_bf16>();
    if (t == "f64") return real<Native<double>>();
    if (t == "f16") return real<Half<from_f16, to_f16, false>>();
    if (t == "f16x2") return real<Half<from_f16, to_f16, true>>();
    if (t == "bf16") return real<Half<from_bf16, to_bf16, false>>();
    if (t == "bf16x2") return real<Half<from_bf16, to_bf16, true>>();
    if (t == "f32x2") return real<Pair>();
    if (t == "s16x2") return packed<s16>();
    if (t == "u16x2") return packed<u16>();
    if (t.ends_with("x2")) return false;
    if (t[0] == 's')
      return bits == 16 ? integer<s16>() : bits == 32 ? integer<s32>() : integer<s64>();
    return (t[0] == 'u' || t[0] == 'b') && (bits == 16   ? integer<u16>()
                                            : bits == 32 ? integer<u32>()
                                                         : integer<u64>());
  }
};

}  // namespace

bool decode_arithmetic(Statement& s, Instruction& in) { return Decoder{s, in}.decode(); }
