// A short message that goes away by itself.

const SHOWN_MS = 6000;

export function toast(text, tone = "good") {
  const message = document.createElement("p");
  message.className = tone;
  message.textContent = text;
  document.getElementById("toasts").replaceChildren(message);
  setTimeout(() => message.remove(), SHOWN_MS);
}
