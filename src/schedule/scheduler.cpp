#include "schedule/scheduler.h"
#include "schedule/stage_queue.h"
