// Lets the user paint a mask over the photo, with a pointer or the keyboard.

import { $, create } from "./dom.js";
import { uniqueFile } from "./files.js";

const LONGEST_SIDE = 1024;
const KEY_STEP = 0.03;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

// A stroke is { points, size, erases }. Its points and size are in fractions of the canvas's width and height.
export class Mask {
  #canvas = $("mask");
  #context = this.#canvas.getContext("2d", { willReadFrequently: true });
  #position = { x: 0.5, y: 0.5 };
  #strokes = [];
  // The stroke that is being painted, while the brush is down.
  #stroke = null;
  isEmpty = true;

  // `onStroke` is given each stroke once it has ended.
  constructor(onStroke) {
    this.onStroke = onStroke;
    const on = (name, listener) => this.#canvas.addEventListener(name, listener);
    on("pointerdown", (event) => {
      // A second finger makes it a pinch, so what the first has painted is taken back.
      if (!event.isPrimary) return this.show(this.#strokes);
      if (event.button) return;
      this.#liftBrush();
      this.#canvas.setPointerCapture(event.pointerId);
      this.#position = this.#positionOf(event);
      this.#lowerBrush();
    });
    on("pointermove", (event) => event.isPrimary && this.#moveTo(this.#positionOf(event)));
    // The browser has taken the touch over, to zoom.
    on("pointercancel", () => this.show(this.#strokes));
    for (const name of ["pointerup", "blur"]) on(name, () => this.#liftBrush());
    on("focus", () => this.#moveTo(this.#position));
    on("keydown", (event) => this.#onKeyDown(event));
  }

  // Gives the canvas the image's aspect ratio. The server stretches a mask over the image, so it need not be as large.
  resize(width, height) {
    const scale = LONGEST_SIDE / Math.max(width, height);
    this.#canvas.width = Math.max(1, Math.round(width * scale));
    this.#canvas.height = Math.max(1, Math.round(height * scale));
  }

  // Shows these strokes and no others.
  show(strokes) {
    const { width, height } = this.#canvas;
    this.#strokes = strokes;
    this.#stroke = null;
    this.#context.clearRect(0, 0, width, height);
    for (const stroke of strokes) this.#draw(stroke);
    // As to the server, a pixel counts if it is at least half covered. Its alpha is its highest byte.
    this.isEmpty = !new Uint32Array(this.#context.getImageData(0, 0, width, height).data.buffer).some((pixel) => pixel >>> 31);
  }

  // Returns the mask as a PNG that is white where it was painted, and black elsewhere.
  async toFile() {
    const { width, height } = this.#canvas;
    const copy = create("canvas", { width, height });
    const context = copy.getContext("2d");
    context.drawImage(this.#canvas, 0, 0);
    for (const [operation, colour] of [["source-in", "white"], ["destination-over", "black"]]) {
      Object.assign(context, { globalCompositeOperation: operation, fillStyle: colour }).fillRect(0, 0, width, height);
    }
    return uniqueFile(await new Promise((done) => copy.toBlob(done)), "mask", "png");
  }

  #onKeyDown(event) {
    const clamp = (fraction) => Math.min(1, Math.max(0, fraction));
    if (event.key === " ") {
      if (!event.repeat) this.#stroke ? this.#liftBrush() : this.#lowerBrush();
    } else if (event.key in ARROWS) {
      const [right, down] = ARROWS[event.key];
      this.#moveTo({ x: clamp(this.#position.x + right * KEY_STEP), y: clamp(this.#position.y + down * KEY_STEP) });
    } else {
      // The key may be one that generates or undoes, which must count the stroke so far.
      return this.#liftBrush();
    }
    event.preventDefault();
  }

  #positionOf({ clientX, clientY }) {
    const box = this.#canvas.getBoundingClientRect();
    return { x: (clientX - box.left) / box.width, y: (clientY - box.top) / box.height };
  }

  #lowerBrush() {
    this.#stroke = { points: [], size: $("brush-size").value / 100, erases: $("eraser").checked };
    this.#moveTo(this.#position);
  }

  #liftBrush() {
    if (this.#stroke) this.onStroke(this.#stroke);
    this.#stroke = null;
  }

  #moveTo(position) {
    if (this.#stroke) {
      this.#stroke.points.push(position);
      this.#draw({ ...this.#stroke, points: [this.#position, position] });
    }
    this.#position = position;
    Object.assign($("brush").style, { left: `${position.x * 100}%`, top: `${position.y * 100}%`, width: `${$("brush-size").value}%` });
  }

  #draw({ points, size, erases }) {
    const [context, { width, height }] = [this.#context, this.#canvas];
    context.globalCompositeOperation = erases ? "destination-out" : "source-over";
    Object.assign(context, { strokeStyle: "magenta", lineCap: "round", lineJoin: "round", lineWidth: size * width });
    context.beginPath();
    // A line of no length is not drawn.
    context.moveTo(points[0].x * width + 0.01, points[0].y * height);
    for (const { x, y } of points) context.lineTo(x * width, y * height);
    context.stroke();
  }
}
