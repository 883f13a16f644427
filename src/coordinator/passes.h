#pragma once

#include "schedule/messages.h"
#include "wire/frame.h"

// Translates between the scheduler's passes and the messages that workers exchange.
namespace millrace::coordinator {

// Makes the message for a dispatch. A sequence's first pass gets its route and its parent, but the caller
// must add the sampling parameters.
wire::BatchT batch_for(const schedule::Dispatch& dispatch);
schedule::PassDone pass_done_in(const wire::ResultT& result);

}  // namespace millrace::coordinator
