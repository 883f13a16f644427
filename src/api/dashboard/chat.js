// The chat box.
(() => {
  const log = byId("conversation");
  let messages = [];
  let running = null;

  function add(className, text) {
    const line = log.appendChild(element("p", className, text));
    log.scrollTop = log.scrollHeight;
    return line;
  }

  async function* chunks(response) {
    if (!response.ok) throw new Error((await response.json()).error.message);
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let unread = "", part = await reader.read(); !part.done; part = await reader.read()) {
      const events = (unread + part.value).split("\n\n");
      unread = events.pop();
      for (const event of events.filter((one) => one.startsWith("data: "))) {
        if (event === "data: [DONE]") return;
        const chunk = JSON.parse(event.slice(6));
        if (chunk.error) throw new Error(chunk.error.message);
        yield chunk;
      }
    }
    throw new Error("The connection closed before the reply ended.");
  }

  async function ask(question, signal) {
    const conversation = messages;
    const asked = { role: "user", content: question };
    add("user", question);
    const reply = add("reply", "");
    let thought = null;
    const started = performance.now();
    const body = JSON.stringify({ model: byId("shown").value, messages: [...conversation, asked], temperature: 0.7, stream: true, stream_options: { include_usage: true } });
    try {
      let workers = [];
      const headers = { "Content-Type": "application/json" };
      for await (const { choices: [choice], usage } of chunks(await fetch(route("v1/chat/completions"), { method: "POST", headers, body, signal }))) {
        const following = log.scrollHeight - log.scrollTop - log.clientHeight < 30;
        if (choice?.delta.reasoning_content) {
          thought ??= log.insertBefore(add("note thought", ""), reply);
          thought.append(choice.delta.reasoning_content);
        }
        reply.append(choice?.delta.content ?? "");
        if (following) log.scrollTop = log.scrollHeight;
        workers = choice?.route ?? workers;
        if (!usage) continue;
        const rate = (1000 * usage.completion_tokens) / (performance.now() - started);
        add("note route", `${workers.join(" → ")} · ${usage.completion_tokens} tokens, ${format(rate)} a second`);
      }
    } catch (error) {
      if (!signal.aborted) add("alert", error.message);
    }
    if (reply.textContent) conversation.push(asked, { role: "assistant", content: reply.textContent });
  }

  byId("chat").addEventListener("submit", async (event) => {
    event.preventDefault();
    if (running) return running.abort();
    const question = byId("message").value.trim();
    if (!question) return;
    byId("message").value = "";
    byId("send").textContent = "Stop";
    log.ariaBusy = "true";
    running = new AbortController();
    await ask(question, running.signal);
    running = null;
    log.ariaBusy = "false";
    byId("send").textContent = "Send";
  });

  byId("clear").addEventListener("click", () => {
    running?.abort();
    messages = [];
    log.replaceChildren();
  });
})();
