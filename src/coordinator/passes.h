#pragma once

#include "schedule/messages.h"
#include "wire/frame.h"

// Translates between the scheduler's passes and the messages that workers exchange.
namespace millrace::coordinator {

// An opening pass gets its route and its parent. How it is sampled is for the caller to add.
wire::BatchT batch_for(const schedule::Dispatch& dispatch);
schedule::PassDone pass_done_in(const wire::ResultT& result);

}  // namespace millrace::coordinator
