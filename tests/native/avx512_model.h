// AVX-512 intrinsics as ordinary functions, so that a CPU without them can run those kernels.
// They come from SIMDe; the few that its version 0.7 lacks are spelled out below.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include <cstdint>
#include <cstring>

template <class Result, class To, class From, class Source>
inline Result ConvertLanes(Source source) {
  From from[sizeof(Source) / sizeof(From)];
  To to[sizeof(Result) / sizeof(To)];
  std::memcpy(from, &source, sizeof source);
  for (size_t i = 0; i < sizeof to / sizeof(To); ++i) to[i] = static_cast<To>(from[i]);
  Result result;
  std::memcpy(&result, to, sizeof result);
  return result;
}

#ifndef _mm512_cvtepu8_epi32
#define _mm512_cvtepu8_epi32 ConvertLanes<__m512i, int32_t, uint8_t>
#endif
#ifndef _mm512_cvtepu16_epi32
#define _mm512_cvtepu16_epi32 ConvertLanes<__m512i, int32_t, uint16_t>
#endif
#ifndef _mm512_cvtepi16_epi32
#define _mm512_cvtepi16_epi32 ConvertLanes<__m512i, int32_t, int16_t>
#endif
#ifndef _mm512_cvtepi32_epi16
#define _mm512_cvtepi32_epi16 ConvertLanes<__m256i, uint16_t, uint32_t>
#endif
#ifndef _mm512_cvtepi16_epi8
#define _mm512_cvtepi16_epi8 ConvertLanes<__m256i, uint8_t, uint16_t>
#endif
#ifndef _mm512_cvtph_ps
#define _mm512_cvtph_ps ConvertLanes<__m512, float, _Float16>
#endif

// Version 0.7 gives this alias the arguments of the masked form.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
