; How ranks wait for each other. It is native code because Python has no fences and would spin holding the GIL.
; native.py fills in the system call's number and the processor's spin hint.

; A number that only rises, and how many threads are asleep waiting for it to.
%Counter = type { i32, i32 }
%Call = type { i64, i64 }
; A rank is at most one step ahead of its peers, so its calls alternate between two places. All of this fits in one
; cache line. Headers are a page apart.
%Header = type { %Counter, [2 x %Call], [4056 x i8] }
; headers, distance between two ranks' slots, rank, size, spins. The same as `Context` in native.py.
%Context = type { ptr, i64, i32, i32, i32 }

; How long a thread sleeps before Python gets to look for Ctrl-C, dead peers and the deadline: 50 ms.
@nap = internal constant { i64, i64 } { i64 0, i64 50000000 }

declare i64 @syscall(i64, ...)
declare ptr @memcpy(ptr, ptr, i64)
$declare_spin_hint

define i32 @peek(ptr %counter) alwaysinline {
  %value = load atomic i32, ptr %counter seq_cst, align 4
  ret i32 %value
}

; Compares by difference, so that counters may wrap.
define internal i1 @has_reached(i32 %value, i32 %goal) alwaysinline {
  %lead = sub i32 %value, %goal
  %reached = icmp sge i32 %lead, 0
  ret i1 %reached
}

; Adds one, and makes this thread's earlier writes visible to whoever sees that.
define i32 @advance(ptr %counter) alwaysinline {
  %before = atomicrmw add ptr %counter, i32 1 seq_cst
  %sleepers_field = getelementptr %Counter, ptr %counter, i32 0, i32 1
  %sleepers = load atomic i32, ptr %sleepers_field seq_cst, align 4
  %nobody = icmp eq i32 %sleepers, 0
  br i1 %nobody, label %done, label %wake
wake:
  ; FUTEX_WAKE, for everyone
  call i64 (i64, ...) @syscall(i64 $futex, ptr %counter, i64 1, i64 2147483647)
  br label %done
done:
  ret i32 %before
}

; Spins, then sleeps once. Returns whether the counter has reached the goal.
define i32 @wait_for(ptr %counter, i32 %goal, i32 %spins) {
entry:
  br label %look
look:
  %spun = phi i32 [ 0, %entry ], [ %spun_next, %spin ]
  %value = call i32 @peek(ptr %counter)
  %reached = call i1 @has_reached(i32 %value, i32 %goal)
  br i1 %reached, label %success, label %spin
spin:
  $spin_hint
  %spun_next = add i32 %spun, 1
  %patient = icmp slt i32 %spun_next, %spins
  br i1 %patient, label %look, label %sleep
sleep:
  %sleepers = getelementptr %Counter, ptr %counter, i32 0, i32 1
  atomicrmw add ptr %sleepers, i32 1 seq_cst
  ; FUTEX_WAIT returns at once if the counter no longer holds the value, so no wake-up is lost.
  %expected = zext i32 %value to i64
  call i64 (i64, ...) @syscall(i64 $futex, ptr %counter, i64 0, i64 %expected, ptr @nap)
  atomicrmw sub ptr %sleepers, i32 1 seq_cst
  %later = call i32 @peek(ptr %counter)
  %reached_later = call i1 @has_reached(i32 %later, i32 %goal)
  %answer = zext i1 %reached_later to i32
  ret i32 %answer
success:
  ret i32 1
}

define internal ptr @header(ptr %context, i32 %rank) alwaysinline {
  %headers = load ptr, ptr %context
  %header = getelementptr %Header, ptr %headers, i32 %rank
  ret ptr %header
}

define internal i32 @setting(ptr %context, i32 %index) alwaysinline {
  %first = getelementptr %Context, ptr %context, i32 0, i32 2
  %field = getelementptr i32, ptr %first, i32 %index
  %value = load i32, ptr %field
  ret i32 %value
}

define internal ptr @call_at(ptr %header, i32 %step) alwaysinline {
  %parity = and i32 %step, 1
  %call = getelementptr %Header, ptr %header, i32 0, i32 1, i32 %parity
  ret ptr %call
}

; Waits until every rank has taken the step that this one has. Returns 0 if they all made the same call, 1 if one
; has not arrived yet and this should be called again, or 2 if all have arrived and disagree.
define i32 @meet(ptr %context) {
entry:
  %rank = call i32 @setting(ptr %context, i32 0)
  %size = call i32 @setting(ptr %context, i32 1)
  %spins = call i32 @setting(ptr %context, i32 2)
  %own_header = call ptr @header(ptr %context, i32 %rank)
  %step = call i32 @peek(ptr %own_header)
  %own_place = call ptr @call_at(ptr %own_header, i32 %step)
  %own_call = load i128, ptr %own_place, align 8
  br label %wait
wait:
  %peer = phi i32 [ 0, %entry ], [ %next_peer, %compare ]
  %verdict = phi i32 [ 0, %entry ], [ %next_verdict, %compare ]
  %header = call ptr @header(ptr %context, i32 %peer)
  %arrived = call i32 @wait_for(ptr %header, i32 %step, i32 %spins)
  %missing = icmp eq i32 %arrived, 0
  br i1 %missing, label %stalled, label %compare
compare:
  %place = call ptr @call_at(ptr %header, i32 %step)
  %call = load i128, ptr %place, align 8
  %same = icmp eq i128 %call, %own_call
  %next_verdict = select i1 %same, i32 %verdict, i32 2
  %next_peer = add i32 %peer, 1
  %more = icmp slt i32 %next_peer, %size
  br i1 %more, label %wait, label %done
stalled:
  ret i32 1
done:
  ret i32 %next_verdict
}

define i32 @copy(ptr %target, ptr %source, i64 %nbytes) alwaysinline {
  call ptr @memcpy(ptr %target, ptr %source, i64 %nbytes)
  ret i32 0
}

; Copies bytes into the window, announces the next step and meets the others there.
define i32 @publish(ptr %context, i64 %code, i64 %count, ptr %slot, ptr %source, i64 %nbytes) {
  call i32 @copy(ptr %slot, ptr %source, i64 %nbytes)
  %rank = call i32 @setting(ptr %context, i32 0)
  %header = call ptr @header(ptr %context, i32 %rank)
  %last_step = call i32 @peek(ptr %header)
  %step = add i32 %last_step, 1
  %code_field = call ptr @call_at(ptr %header, i32 %step)
  %count_field = getelementptr %Call, ptr %code_field, i32 0, i32 1
  store i64 %code, ptr %code_field
  store i64 %count, ptr %count_field
  call i32 @advance(ptr %header)
  %verdict = call i32 @meet(ptr %context)
  ret i32 %verdict
}
