/* What every header needs: the version, linkage, and the macros that build option structs. */
#ifndef FUSEGRAD_BASE_H
#define FUSEGRAD_BASE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define FG_VERSION "0.1.0"

/* Options travel in structs that carry their own size, so that a later release can add fields just
 * before end_. (sizeof would not do: a small field can hide in the tail padding.) NULL, and any field
 * left at zero, means the default; size 0 is an error. Calls copy their options and strings.
 *
 * FG_INIT gives a struct's value and FG_OPTIONS a pointer to one. In C the pointer lasts until the end
 * of the block, and in C++ until the end of the statement. */
#define FG_ZERO INT32_MIN /* a true zero, for a number whose default is something else */

#ifndef __cplusplus

#define FG_BEGIN_DECLS _Pragma("GCC visibility push(default)")
#define FG_END_DECLS _Pragma("GCC visibility pop")
#define FG_INIT(type, ...)                                                                                             \
    { .size = offsetof(type, end_), __VA_ARGS__ }
#define FG_OPTIONS(type, ...) (&(const type)FG_INIT(type, __VA_ARGS__))

#else

#define FG_BEGIN_DECLS _Pragma("GCC visibility push(default)") extern "C" {
#define FG_END_DECLS                                                                                                   \
    }                                                                                                                  \
    _Pragma("GCC visibility pop")

/* C++17 has no designated initialisers, and C++20 wants them in order. So each `.field = value` (16 at
 * most) becomes an assignment to a temporary, which fields() finds while it is being built. */
template <class Options>
class fg_builder_ {
  public:
    fg_builder_() : outer(innermost) {
        value.size = offsetof(Options, end_);
        innermost = this;
    }
    static Options &fields() { return innermost->value; }
    static const Options *finish() {
        const fg_builder_ *built = innermost;
        innermost = built->outer;
        return &built->value;
    }

  private:
    static inline thread_local fg_builder_ *innermost = nullptr;
    fg_builder_ *outer;
    Options value{};
};
#define FG_SET4_(to, a, b, c, d) (void)(to a), (void)(to b), (void)(to c), (void)(to d)
#define FG_SET16_(to, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, too_many, ...)                                   \
    FG_SET4_(to, a, b, c, d), FG_SET4_(to, e, f, g, h), FG_SET4_(to, i, j, k, l), FG_SET4_(to, m, n, o, p) too_many
#define FG_OPTIONS(type, ...)                                                                                          \
    ((void)fg_builder_<type>(), FG_SET16_(fg_builder_<type>::fields(), __VA_ARGS__, , , , , , , , , , , , , , , , , ), \
     fg_builder_<type>::finish())
#define FG_INIT(type, ...) (type(*FG_OPTIONS(type, __VA_ARGS__)))

#endif
#endif
