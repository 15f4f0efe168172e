// Filling and emptying mailboxes.
//
// The slow step between two cores is writing to a cache line of which both hold a copy: up to ten
// times as slow as writing to one that only the other holds. So the sole reader of a line writes
// to it too, which takes it from the sender's cache. Lines with several readers are written
// with non-temporal stores.
#pragma once

#include "base/call.h"

namespace rankwise::mailboxes {

// Fills a box that several ranks will read.
void broadcast(std::byte* box, Span data);

// Makes the box's cache lines exclusive to this core: for its sole reader, who has finished.
void take_ownership(Span box);

// Copies out of a box and takes ownership of its lines. `non_temporal` is for a result that is too
// large for the caches.
void drain(Span out, std::byte* box, bool non_temporal);

// Copies `out` from a box and puts as much of `next` in its place, in one pass. `next` goes to
// `kept` too, unless that is null.
void drain_and_refill(Span out, std::byte* box, const std::byte* next, std::byte* kept,
                      bool non_temporal);

// Copies to part of a result.
void store(Span out, const std::byte* from, bool non_temporal);

}  // namespace rankwise::mailboxes
