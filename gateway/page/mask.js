// Lets the user paint a mask over the init image, with a pointer or the keyboard.

const LONGEST_SIDE = 1024;
const KEY_STEP = 0.03;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

export class Mask {
  // The brush's position, in fractions of the canvas's width and height.
  #position = { x: 0.5, y: 0.5 };
  #isDown = false;

  constructor({ canvas, brush, size, eraser, onChange }) {
    Object.assign(this, { canvas, brush, size, eraser, onChange });
    this.context = canvas.getContext("2d", { willReadFrequently: true });
    canvas.addEventListener("pointerdown", (event) => {
      if (event.button) return;
      canvas.setPointerCapture(event.pointerId);
      this.#position = this.#positionOf(event);
      this.#setBrushDown(true);
    });
    canvas.addEventListener("pointermove", (event) => this.#moveTo(this.#positionOf(event)));
    for (const name of ["pointerup", "pointercancel", "blur"]) canvas.addEventListener(name, () => this.#setBrushDown(false));
    canvas.addEventListener("focus", () => this.#moveTo(this.#position));
    canvas.addEventListener("keydown", (event) => this.#onKeyDown(event));
  }

  // Gives the canvas the image's aspect ratio. The server stretches a mask over the image, so it need not be as large.
  resize(width, height) {
    const scale = LONGEST_SIDE / Math.max(width, height);
    this.canvas.width = Math.max(1, Math.round(width * scale));
    this.canvas.height = Math.max(1, Math.round(height * scale));
  }

  clear() {
    this.context.clearRect(0, 0, this.canvas.width, this.canvas.height);
    this.onChange();
  }

  get isEmpty() {
    const { data } = this.context.getImageData(0, 0, this.canvas.width, this.canvas.height);
    return !new Uint32Array(data.buffer).some(Boolean);
  }

  // Returns the mask as a PNG that is white where it was painted, and black elsewhere.
  async toFile() {
    const { width, height } = this.canvas;
    const copy = Object.assign(document.createElement("canvas"), { width, height });
    const context = copy.getContext("2d");
    context.drawImage(this.canvas, 0, 0);
    for (const [operation, colour] of [["source-in", "white"], ["destination-over", "black"]]) {
      Object.assign(context, { globalCompositeOperation: operation, fillStyle: colour }).fillRect(0, 0, width, height);
    }
    return new File([await new Promise((done) => copy.toBlob(done))], "mask.png", { type: "image/png" });
  }

  #onKeyDown(event) {
    const clamp = (fraction) => Math.min(1, Math.max(0, fraction));
    if (event.key === " ") {
      if (!event.repeat) this.#setBrushDown(!this.#isDown);
    } else if (event.key in ARROWS) {
      const [right, down] = ARROWS[event.key];
      this.#moveTo({ x: clamp(this.#position.x + right * KEY_STEP), y: clamp(this.#position.y + down * KEY_STEP) });
    } else {
      return;
    }
    event.preventDefault();
  }

  #positionOf({ clientX, clientY }) {
    const box = this.canvas.getBoundingClientRect();
    return { x: (clientX - box.left) / box.width, y: (clientY - box.top) / box.height };
  }

  #setBrushDown(isDown) {
    if (isDown === this.#isDown) return;
    this.#isDown = isDown;
    this.#moveTo(this.#position);
    this.onChange();
  }

  #moveTo(position) {
    const { context, canvas: { width, height } } = this;
    if (this.#isDown) {
      context.globalCompositeOperation = this.eraser.checked ? "destination-out" : "source-over";
      Object.assign(context, { strokeStyle: "magenta", lineCap: "round", lineWidth: (this.size.value / 100) * width });
      context.beginPath();
      context.moveTo(this.#position.x * width, this.#position.y * height);
      // A line of no length is not drawn.
      context.lineTo(position.x * width + 0.01, position.y * height);
      context.stroke();
    }
    this.#position = position;
    Object.assign(this.brush.style, { left: `${position.x * 100}%`, top: `${position.y * 100}%`, width: `${this.size.value}%` });
  }
}
