// A chart over time, read with the pointer or the arrow keys.

import { moment, NOTHING } from "../format.js";
import { h, patch } from "./dom.js";
import { empty } from "./parts.js";
import { axes, layOut, shapes } from "./plot.js";

const KEY_STEPS = {
  ArrowLeft: -1,
  ArrowRight: 1,
  PageUp: -10,
  PageDown: 10,
  Home: -Infinity,
  End: Infinity,
};

/**
 * `points` have an `at`, oldest first. Each of `series` is `{ label, color, value }`, and may be
 * `fill` or `dashed`. `unit` is one of those in scales.js.
 */
export function chart({ height = 220, whenEmpty, ...spec }) {
  if (spec.points.length < 2) {
    const text = whenEmpty ?? "It fills in as the broker takes samples.";
    const props = { class: "chart-space", style: { "min-height": `${height}px` } };
    return h("div", props, empty("No history yet", text));
  }
  return h("time-chart", { spec: { ...spec, height } });
}

class TimeChart extends HTMLElement {
  #spec;
  #layout;
  // A moment and not an index, so that it stays put when new points arrive.
  #cursorMs = null;
  #resizes = new ResizeObserver(() => requestAnimationFrame(() => this.#measure()));

  set spec(spec) {
    this.#spec = spec;
    this.#measure();
  }

  connectedCallback() {
    this.#resizes.observe(this);
    this.#measure();
  }

  disconnectedCallback() {
    this.#resizes.disconnect();
  }

  #measure() {
    if (!this.clientWidth) return;
    this.#layout = layOut(this.#spec, this.clientWidth, this.#spec.height);
    this.#draw();
  }

  #nearest(distance) {
    const { times } = this.#layout;
    return times.reduce((best, ms, at) => (distance(ms) < distance(times[best]) ? at : best), 0);
  }

  get #index() {
    const { times } = this.#layout;
    return this.#nearest((ms) => Math.abs(ms - (this.#cursorMs ?? times.at(-1))));
  }

  #moveTo(index) {
    this.#cursorMs = this.#layout.times[index] ?? null;
    this.#draw();
  }

  #point = (event) => {
    const x = event.clientX - this.getBoundingClientRect().left;
    this.#moveTo(this.#nearest((ms) => Math.abs(this.#layout.x(ms) - x)));
  };

  #press = (event) => {
    if (event.key === "Escape") this.#moveTo(null);
    if (!(event.key in KEY_STEPS) || event.altKey || event.metaKey) return;
    event.preventDefault();
    const last = this.#layout.times.length - 1;
    this.#moveTo(Math.min(Math.max(this.#index + KEY_STEPS[event.key], 0), last));
  };

  #draw() {
    const layout = this.#layout;
    const { label, height } = this.#spec;
    const index = this.#index;
    const isReading = this.#cursorMs !== null;
    const readings = layout.layers.map((layer) => {
      const value = layer.values[index];
      return { ...layer, text: value == null ? NOTHING : layout.unit.format(value) };
    });
    const spoken = readings.map((reading) => `${reading.label} ${reading.text}`).join(", ");
    // To a screen reader it is a slider over time, whose value is the read-out.
    const slider = {
      class: "plot",
      role: "slider",
      tabindex: 0,
      "aria-label": label,
      "aria-valuemin": 0,
      "aria-valuemax": layout.times.length - 1,
      "aria-valuenow": index,
      "aria-valuetext": `${moment(layout.times[index])}: ${spoken}`,
      style: { height: `${height}px` },
      onpointermove: this.#point,
      onpointerdown: this.#point,
      onpointerleave: (event) => event.pointerType === "touch" || this.#moveTo(null),
      onkeydown: this.#press,
      onfocus: () => this.#moveTo(this.#index),
      onblur: () => this.#moveTo(null),
    };
    const drawing = h(
      "svg",
      null,
      axes(layout),
      shapes(layout),
      isReading && cursor(layout, index),
    );
    patch(
      this,
      h("div", slider, drawing, isReading && readOut(layout, index, readings)),
      h("ul", { class: "legend" }, readings.length > 1 && readings.map(legendEntry)),
    );
  }
}

const swatch = ({ color, dashed }) =>
  h("span", { class: dashed ? "swatch dashed" : "swatch", style: { color: `var(--${color})` } });

const legendEntry = (reading) => h("li", null, swatch(reading), reading.label);

function cursor({ times, layers, stacked, top, bottom, x, y }, index) {
  const at = x(times[index]);
  const dot = ({ color, highs }) =>
    highs[index] != null &&
    h("circle", { cx: at, cy: y(highs[index]), r: 4, style: { color: `var(--${color})` } });
  const line = h("line", { x1: at, x2: at, y1: top, y2: bottom });
  return h("g", { class: "cursor" }, line, !stacked && layers.map(dot));
}

function readOut({ times, stacked, left, right, x }, index, readings) {
  const at = x(times[index]);
  const row = (reading) => h("p", null, swatch(reading), reading.label, h("b", null, reading.text));
  const side = at > (left + right) / 2 ? "before" : "after";
  return h(
    "div",
    { class: `read-out ${side}`, style: { "--at": `${at}px` } },
    h("time", null, moment(times[index])),
    (stacked ? readings.toReversed() : readings).map(row),
  );
}

customElements.define("time-chart", TimeChart);
